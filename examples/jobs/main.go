// Command jobs reserves tokens as it accepts each job, and has worker processes run the
// jobs. Two workers are killed, and each job is still charged once. It needs no server.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// These variables make the program a worker.
const (
	envQueue = "JOBS_QUEUE"
	envRedis = "JOBS_REDIS"
	envDieAt = "JOBS_DIE_AT"
)

func main() {
	url := flag.String("redis", "", "a redis:// `URL` (default: one in this process)")
	flag.Parse()
	var err error
	if dir := os.Getenv(envQueue); dir != "" {
		err = runWorker(context.Background(), os.Getenv(envRedis), queue(dir), os.Getenv(envDieAt))
	} else {
		err = run(context.Background(), *url, os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "jobs:", err)
		os.Exit(1)
	}
}

// connect returns the limiter, which is the same in the API and in the workers.
func connect(url string) (*rediscaps.CountLimiter, io.Closer, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		return nil, nil, fmt.Errorf("-redis: %w", err)
	}
	rdb := redis.NewClient(options)
	limiter, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "jobs", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"}},
	})
	return limiter, rdb, err
}

// accept is the API. It holds the job's estimate until a worker gets to it.
func accept(ctx context.Context, limiter *rediscaps.CountLimiter, q queue, j job) error {
	_, err := limiter.Reserve(ctx, j.request())
	// A job that is still open may have missed the queue, and a worker runs no job twice.
	if duplicate, ok := errors.AsType[*rediscaps.DuplicateError](err); err == nil || ok && duplicate.Running {
		return q.put(j)
	}
	return err
}

func run(ctx context.Context, url string, out io.Writer) error {
	if url == "" {
		server, err := miniredis.Run()
		if err != nil {
			return err
		}
		defer server.Close()
		url = "redis://" + server.Addr()
	}
	limiter, rdb, err := connect(url)
	if err != nil {
		return err
	}
	defer func() { _ = rdb.Close() }()
	dir, err := os.MkdirTemp("", "jobs")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()

	tenant := "acme-" + rand.Text() // Your Redis remembers the IDs of earlier runs.
	for _, j := range []job{{tenant, "a", 3}, {tenant, "b", 5}, {tenant, "b", 5}, {tenant, "c", 2}} {
		if err := accept(ctx, limiter, queue(dir), j); err != nil {
			return err
		}
		_, _ = fmt.Fprintf(out, "accepted %s, of %d pages\n", j.ID, j.Pages)
	}
	for _, dieAt := range []string{"b: page 2", "b: committed", ""} {
		if err := errors.Join(printBalance(ctx, limiter, tenant, out), startWorker(ctx, url, dir, dieAt, out)); err != nil {
			return err
		}
	}
	return printBalance(ctx, limiter, tenant, out)
}

// startWorker runs this program again as a worker, and waits for its end.
func startWorker(ctx context.Context, url, dir, dieAt string, out io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, self) //nolint:gosec // it is this very program
	cmd.Env = append(os.Environ(), envRedis+"="+url, envQueue+"="+dir, envDieAt+"="+dieAt)
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	if err = cmd.Run(); dieAt != "" && cmd.ProcessState != nil && !cmd.ProcessState.Success() {
		_, _ = fmt.Fprintln(out, "the worker was killed")
		return nil
	}
	return err
}

func printBalance(ctx context.Context, limiter *rediscaps.CountLimiter, tenant string, out io.Writer) error {
	counters, err := limiter.Counters(ctx, rediscaps.For(tenant))
	for _, c := range counters {
		_, _ = fmt.Fprintf(out, "balance: %d used and %d reserved, of %d\n", c.Used, c.Reserved, c.Max)
	}
	return err
}
