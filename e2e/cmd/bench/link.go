package main

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// link is the way from the callers to a server.
type link string

const (
	loopback link = "loopback"
	delayed  link = "1ms"

	linkDelay = time.Millisecond
	proxyFlag = "proxy-to"
)

func parseLink(text string) (link, error) {
	if l := link(text); l == loopback || l == delayed {
		return l, nil
	}
	return "", fmt.Errorf("%q is neither %s nor %s", text, loopback, delayed)
}

// open returns the address at which target is reached over the link, until ctx ends.
// The proxy is a process of its own, to keep its allocations and its CPU time out of the figures.
func (l link) open(ctx context.Context, target string) (addr string, err error) {
	if l == loopback {
		return target, nil
	}
	cmd, err := rig.Self(ctx, "-"+proxyFlag, target)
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

func serveProxy(ctx context.Context, target string) error {
	p, err := proxy.Start(ctx, target)
	if err != nil {
		return err
	}
	defer p.Stop()
	p.Set(proxy.Faults{Delay: linkDelay})
	fmt.Println(p.Addr)
	<-ctx.Done()
	return nil
}

// checkDelay measures what the proxy adds to a PING, and fails unless that is about linkDelay.
func checkDelay(ctx context.Context, direct, proxied string) error {
	var took [2]time.Duration
	for i, addr := range []string{direct, proxied} {
		client := redis.NewClient(&redis.Options{Addr: addr})
		ping := func(ctx context.Context, _ int) error { return client.Ping(ctx).Err() }
		latencies, err := drive(ctx, ping, load{callers: 1, tenants: 1}, 200*time.Millisecond)
		_ = client.Close()
		if err != nil {
			return err
		}
		took[i] = latencies.quantile(0.5)
	}
	added := took[1] - took[0]
	if added < linkDelay*9/10 || added > linkDelay*3/2 {
		return fmt.Errorf("the proxy adds %v instead of %v: is the machine busy?", added, linkDelay)
	}
	fmt.Printf("\nThe proxy adds %.2f ms to the median PING.\n", added.Seconds()*1e3)
	return nil
}
