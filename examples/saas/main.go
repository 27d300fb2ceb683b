// Command saas is a small multi-tenant service whose plans are enforced by
// rediscaps. It needs no server: see README.md for a tour.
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
	"path/filepath"
	"syscall"
	"time"
)

type options struct{ addr, database, redis, limits string }

func main() {
	var opts options
	flag.StringVar(&opts.addr, "addr", "127.0.0.1:8080", "the `address` to listen on")
	flag.StringVar(&opts.database, "db", "", "a postgres:// URL or an SQLite `file` (default: a temporary one)")
	flag.StringVar(&opts.redis, "redis", "", "a redis:// `URL` (default: an embedded Redis)")
	flag.StringVar(&opts.limits, "limits", "limits.yaml", "the `file` of limits and plans, which is watched")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "saas: unexpected argument %q\n", flag.Arg(0))
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, opts, func(addr net.Addr) { slog.Info("listening", "addr", addr) })
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "saas:", err)
		os.Exit(1)
	}
}

// run serves until ctx ends, and then lets the requests in flight finish.
func run(ctx context.Context, opts options, listening func(net.Addr)) error {
	if opts.database == "" {
		dir, err := os.MkdirTemp("", "saas-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		opts.database = filepath.Join(dir, "saas.db")
	}
	db, err := openDatabase(ctx, opts.database)
	if err != nil {
		return fmt.Errorf("opening the database: %w", err)
	}
	defer func() { _ = db.Close() }()

	rdb, closeRedis, err := openRedis(opts.redis)
	if err != nil {
		return fmt.Errorf("opening Redis: %w", err)
	}
	defer closeRedis()

	handler, err := newService(ctx, opts.limits, db, rdb, slog.Default())
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return err
	}
	listening(listener.Addr())

	// ReadTimeout also bounds how long a slow client can hold a reservation.
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, ReadTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return errors.Join(err, server.Shutdown(grace))
}
