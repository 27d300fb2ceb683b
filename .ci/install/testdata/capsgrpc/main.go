// This program has capsgrpc refuse a call.
package main

import (
	"context"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsgrpc"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	rdb := redis.NewClient(&redis.Options{Addr: must(miniredis.Run()).Addr()})
	calls := must(rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1, Window: time.Minute}},
	}))
	info := &grpc.UnaryServerInfo{FullMethod: health.Health_Check_FullMethodName}
	intercept := must(capsgrpc.UnaryServerInterceptor(capsgrpc.Count(info.FullMethod, calls,
		func(_ context.Context, msg *health.HealthCheckRequest) (rediscaps.Request, error) {
			return rediscaps.For(msg.GetService()), nil
		})))

	echo := func(_ context.Context, msg any) (any, error) { return msg, nil }
	for _, want := range []codes.Code{codes.OK, codes.ResourceExhausted} {
		if _, err := intercept(context.Background(), &health.HealthCheckRequest{Service: "acme"}, info, echo); status.Code(err) != want {
			log.Fatalf("got %v, want %v", err, want)
		}
	}
}
