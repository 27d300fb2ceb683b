// Package rig holds what the benchmark and the fault suite both need.
package rig

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// Main runs a command until it ends or is interrupted, and exits with 1 if it fails.
func Main(run func(context.Context) error) {
	logging.Disable() // go-redis reports every failed dial
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// RedisBinary returns the redis-server to run.
func RedisBinary() string { return cmp.Or(os.Getenv(redisproc.EnvBinary), "redis-server") }

// Setting describes the software and hardware of a run that uses server.
func Setting(server *redisproc.Server) (string, error) {
	info, err := server.Info()
	if err != nil {
		return "", err
	}
	name := "Redis " + info["redis_version"]
	if version, ok := info["valkey_version"]; ok {
		name = "Valkey " + version
	}
	return fmt.Sprintf("%s, %s, %s/%s, %d cores", name, runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU()), nil
}

// Self returns a command that runs this program again with other arguments.
func Self(ctx context.Context, args ...string) (*exec.Cmd, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stderr = os.Stderr
	return cmd, nil
}

// Tenant returns the name of the ith tenant.
func Tenant(i int) string { return "tenant-" + strconv.Itoa(i) }

// Each calls do for 0 to n-1 from several callers, and stops at the first error.
func Each(ctx context.Context, callers, n int, do func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range callers {
		group.Go(func() error {
			for i := int(taken.Add(1)); i <= n; i = int(taken.Add(1)) {
				if err := cmp.Or(do(ctx, i-1), ctx.Err()); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// LiveHeap returns the bytes that survive garbage collection.
func LiveHeap() int64 {
	runtime.GC()
	runtime.GC() // a sync.Pool keeps its contents for one cycle
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
