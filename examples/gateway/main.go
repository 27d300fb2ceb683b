// Command gateway is a small AI gateway in front of a fake model. rediscaps
// limits its requests and tokens a minute, its streams at once, and its tokens a
// billing month. It needs no server: see README.md for a tour.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
	_ "time/tzdata" // The subscriptions name time zones, which a small container may lack.

	"github.com/redis/go-redis/v9"
)

type options struct{ addr, redis string }

func main() {
	var opts options
	flag.StringVar(&opts.addr, "addr", "127.0.0.1:8080", "the `address` to listen on")
	flag.StringVar(&opts.redis, "redis", "", "a redis:// `URL` (default: count in this process)")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "gateway: unexpected argument %q\n", flag.Arg(0))
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, opts, func(addr net.Addr) { slog.Info("listening", "try", fmt.Sprintf("curl http://%v/acme/usage", addr)) })
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "gateway:", err)
		os.Exit(1)
	}
}

// run serves until ctx ends, and then lets the streams in flight finish.
func run(ctx context.Context, opts options, listening func(net.Addr)) error {
	var rdb *redis.Client
	if opts.redis != "" {
		redisOpts, err := redis.ParseURL(opts.redis)
		if err != nil {
			return fmt.Errorf("-redis: %w", err)
		}
		rdb = redis.NewClient(redisOpts)
		defer func() { _ = rdb.Close() }()
	}
	db, err := sampleDatabase()
	if err != nil {
		return err
	}
	g, err := newGateway(db, rdb, fakeModel, slog.Default())
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return err
	}
	listening(listener.Addr())

	// WriteTimeout bounds how long a client that stops reading can hold a stream's slot.
	server := &http.Server{Handler: g.routes(), ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 15*time.Second)
	defer cancel()
	// Drain sends the usage that Redis has not yet heard of.
	return errors.Join(err, server.Shutdown(grace), g.limiter.Drain(grace))
}
