package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// link is the way from the callers to a server: the delay that it adds to a round trip.
type link time.Duration

const (
	loopback link = 0
	delayed       = link(time.Millisecond)

	proxyFlag = "proxy-to"
)

func (l link) String() string {
	if l == loopback {
		return "loopback"
	}
	return time.Duration(l).String()
}

func parseLink(text string) (link, error) {
	if text == loopback.String() {
		return loopback, nil
	}
	delay, err := time.ParseDuration(text)
	if err != nil || delay < 0 {
		return 0, fmt.Errorf("%q is neither %s nor a delay such as 40ms", text, loopback)
	}
	return link(delay), nil
}

// open returns the address at which target is reached over the link, until ctx ends.
// The proxy is a process of its own, to keep its allocations and its CPU time out of the figures.
func (l link) open(ctx context.Context, target string) (addr string, err error) {
	if l == loopback {
		return target, nil
	}
	cmd, err := rig.Self(ctx, "-"+proxyFlag, target, "-links", l.String())
	if err != nil {
		return "", err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return "", err
	}
	if _, err := child.Start(cmd); err != nil {
		return "", err
	}
	_, err = fmt.Fscanln(output, &addr)
	return addr, err
}

func (l link) serveProxy(ctx context.Context, target string) error {
	p, err := proxy.Start(ctx, target)
	if err != nil {
		return err
	}
	defer p.Stop()
	p.Set(proxy.Faults{Delay: time.Duration(l)})
	fmt.Println(p.Addr)
	<-ctx.Done()
	return nil
}

// checkDelay measures what the proxy adds to a PING, and fails unless that is about the link's delay.
func (l link) checkDelay(ctx context.Context, direct, proxied string) error {
	near, nearErr := pingTime(ctx, direct)
	far, farErr := pingTime(ctx, proxied)
	if err := errors.Join(nearErr, farErr); err != nil {
		return err
	}
	added, want := far-near, time.Duration(l)
	if added < want*9/10 || added > want*3/2 {
		return fmt.Errorf("the proxy adds %v instead of %v: is the machine busy?", added, want)
	}
	fmt.Printf("\nThe proxy adds %.2f ms to the median PING.\n", added.Seconds()*1e3)
	return nil
}

// pingTime returns the median time of a PING on an open connection.
func pingTime(ctx context.Context, addr string) (time.Duration, error) {
	client := redis.NewClient(&redis.Options{Addr: addr})
	defer func() { _ = client.Close() }()
	ping := func(ctx context.Context, _ int) error { return client.Ping(ctx).Err() }
	if err := ping(ctx, 0); err != nil {
		return 0, err
	}
	latencies, err := drive(ctx, ping, load{callers: 1, tenants: 1}, 200*time.Millisecond)
	return latencies.quantile(0.5), err
}
