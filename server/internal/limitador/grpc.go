package limitador

import (
	"context"
	"time"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps/server/internal/limitador/kuadrant"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/rls"
	"github.com/rediscaps/rediscaps/server/internal/serve"
)

func (s *service) grpcServer() *grpc.Server {
	server := serve.NewGRPC()
	rls.Register(server, s.shouldRateLimit)
	kuadrant.Register(server, kuadrant.Service{
		Check: s.checkRateLimit, Report: s.reportHits, Reserve: s.reserveAmount, Commit: s.commitAmount,
	})
	if s.options.reflection {
		reflection.RegisterV1(server)
	}
	return server
}

func newCall(domain string, descriptors []*rls.Descriptor, delta uint64) *call {
	return &call{namespace: domain, input: limits.Input{Descriptors: descriptors}, delta: delta}
}

func (s *service) shouldRateLimit(ctx context.Context, req rls.Request) (rls.Decision, error) {
	if s.metrics.latency != nil {
		defer s.metrics.observeLatency(time.Now())
	}
	return s.checkAndReport(ctx, newCall(req.Domain, req.Descriptors, req.Hits), s.options.headers)
}

// checkRateLimit asks for room for 1, whatever the request's hits.
func (s *service) checkRateLimit(ctx context.Context, req rls.Request) (rls.Decision, error) {
	c := newCall(req.Domain, req.Descriptors, 1)
	refusing, err := s.check(ctx, c)
	if err == nil {
		s.metrics.decided(c, refusing, 0)
	}
	return rls.Decision{OverLimit: refusing != nil}, err
}

func (s *service) reportHits(ctx context.Context, req rls.Request) (rls.Decision, error) {
	c := newCall(req.Domain, req.Descriptors, req.Hits)
	_, err := s.report(ctx, c)
	if err == nil {
		s.metrics.counted(c)
	}
	return rls.Decision{}, err
}

var errNoReservations = status.Error(codes.Unimplemented, "reservations are disabled")

func (s *service) reserveAmount(ctx context.Context, req kuadrant.ReserveRequest) (out kuadrant.ReserveResponse, _ error) {
	ttl := s.options.maxReservationTTL
	switch {
	case s.options.noReservations:
		return out, errNoReservations
	case req.Domain == "":
		return out, nil
	case req.TTL < 0:
		return out, status.Error(codes.InvalidArgument, "the ttl is negative")
	case req.TTL > 0:
		ttl = min(ttl, req.TTL)
	}
	c := newCall(req.Domain, req.Descriptors, req.Amount)
	held, refusing, err := s.reserve(ctx, c, ttl)
	if err != nil {
		return out, err
	}
	if s.metrics.decided(c, refusing, 0); refusing != nil {
		return kuadrant.ReserveResponse{Code: rlsv3.RateLimitResponse_OVER_LIMIT}, nil
	}
	return kuadrant.ReserveResponse{Code: rlsv3.RateLimitResponse_OK, ID: held.id, Amount: held.amount}, nil
}

func (s *service) commitAmount(ctx context.Context, req kuadrant.CommitRequest) (released bool, _ error) {
	if s.options.noReservations {
		return false, errNoReservations
	} else if req.Domain == "" {
		return false, nil
	}
	c := newCall(req.Domain, req.Descriptors, req.Amount)
	released, err := s.commit(ctx, c, req.ID)
	if err == nil {
		s.metrics.counted(c)
	}
	return released, err
}
