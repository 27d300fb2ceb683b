package limitador

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/server/internal/rls"
	"github.com/rediscaps/rediscaps/server/internal/serve"
)

const (
	benchCallers = 64
	benchTurn    = 4000 // calls

	plainCondition       = "descriptors[0].method == 'POST'"
	interpretedCondition = "descriptors[0].method.startsWith('PO')"
)

// BenchmarkShouldRateLimit has 64 callers ask the server and a handler that does nothing, in
// short turns, so that a change in the machine's load hits both. x-noop is the ratio of their rates.
func BenchmarkShouldRateLimit(b *testing.B) {
	for _, c := range []struct {
		name, storage, condition string
		otherLimits              int
	}{
		{"memory", inMemory, plainCondition, 0},
		{"memory/interpreted", inMemory, interpretedCondition, 0},
		{"memory/100_other_limits", inMemory, plainCondition, 100},
		{"memory/1000_other_limits", inMemory, plainCondition, 1000},
		{"redis_cached", onRedisCached, plainCondition, 0},
		{"redis", onRedis, plainCondition, 0},
	} {
		b.Run(c.name, func(b *testing.B) {
			if c.storage != inMemory && os.Getenv(redisproc.EnvBinary) == "" {
				b.Skip(redisproc.EnvBinary + " is not set")
			}
			const limit = "- {namespace: %s, seconds: %d, max_value: 1000000000000, conditions: [%q], variables: []}\n"
			var file strings.Builder
			fmt.Fprintf(&file, limit, "shop", 3600, c.condition)
			for i := range c.otherLimits {
				fmt.Fprintf(&file, limit, fmt.Sprint("other", i/10), i+1, c.condition)
			}
			server, noop := start(b, file.String(), storageArgs(b, c.storage)...), startNoop(b)
			turn(b, server)
			turn(b, noop)
			var ours, theirs time.Duration
			var ratios []float64
			for b.Loop() {
				took, noopTook := turn(b, server), turn(b, noop)
				ours, theirs, ratios = ours+took, theirs+noopTook, append(ratios, noopTook.Seconds()/took.Seconds())
			}
			slices.Sort(ratios)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*benchTurn)/ours.Seconds(), "calls/s")
			b.ReportMetric(float64(b.N*benchTurn)/theirs.Seconds(), "noop-calls/s")
			b.ReportMetric(ratios[len(ratios)/2], "x-noop")
		})
	}
}

func turn(b *testing.B, s *running) time.Duration {
	client := rlsv3.NewRateLimitServiceClient(s.conn)
	req := &rlsv3.RateLimitRequest{Domain: "shop", Descriptors: []*rls.Descriptor{descriptor(annPosts)}}
	var calls atomic.Int64
	var callers sync.WaitGroup
	began := time.Now()
	for range benchCallers {
		callers.Go(func() {
			for calls.Add(1) <= benchTurn {
				if response, err := client.ShouldRateLimit(context.Background(), req); response.GetOverallCode() != granted {
					b.Errorf("got %v, %v", response, err)
					return
				}
			}
		})
	}
	callers.Wait()
	return time.Since(began)
}

// startNoop serves a handler that does nothing, on a gRPC server with the same settings.
func startNoop(b *testing.B) *running {
	grpcServer := serve.NewGRPC()
	rls.Register(grpcServer, func(context.Context, rls.Request) (rls.Decision, error) { return rls.Decision{}, nil })
	server, err := serve.Listen(serve.Config{HTTPAddr: "127.0.0.1:0", HTTP: http.NotFoundHandler(), GRPCAddr: "127.0.0.1:0", GRPC: grpcServer})
	require.NoError(b, err)
	ended := make(chan error)
	go func() { ended <- server.Run(b.Context()) }()
	b.Cleanup(func() { require.NoError(b, <-ended) })
	return connect(b, server.HTTPAddr(), server.GRPCAddr())
}
