// Package rls serves Envoy's rate-limit service, and leaves the decisions to a [Decider].
package rls

import (
	"context"
	"errors"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
)

// Descriptor is a list of entries, each with a key and a value.
type Descriptor = commonv3.RateLimitDescriptor

// Request is one call. All its descriptors make one decision.
type Request struct {
	Domain      string // never empty
	Descriptors []*Descriptor
	Hits        uint64 // at least 1
}

// Header is for Envoy to add to its response.
type Header struct{ Key, Value string }

// Decision is the answer to a request.
type Decision struct {
	OverLimit bool
	Headers   []Header
}

// Decider checks a request and counts it. A refusal is a decision. An error goes through [Status].
type Decider func(context.Context, Request) (Decision, error)

// Register adds the service to server.
func Register(server grpc.ServiceRegistrar, decide Decider) {
	rlsv3.RegisterRateLimitServiceServer(server, decide)
}

// ShouldRateLimit is the service's method. A request with no domain gets the code UNKNOWN.
func (decide Decider) ShouldRateLimit(ctx context.Context, in *rlsv3.RateLimitRequest) (*rlsv3.RateLimitResponse, error) {
	if in.GetDomain() == "" {
		return &rlsv3.RateLimitResponse{}, nil
	}
	decision, err := decide(ctx, Request{Domain: in.GetDomain(), Descriptors: in.GetDescriptors(), Hits: uint64(max(1, in.GetHitsAddend()))})
	if err != nil {
		return nil, Status(err)
	}
	out := &rlsv3.RateLimitResponse{OverallCode: rlsv3.RateLimitResponse_OK}
	if decision.OverLimit {
		out.OverallCode = rlsv3.RateLimitResponse_OVER_LIMIT
	}
	for _, header := range decision.Headers {
		out.ResponseHeadersToAdd = append(out.ResponseHeadersToAdd, &corev3.HeaderValue{Key: header.Key, Value: header.Value})
	}
	return out, nil
}

// Status returns the gRPC error for err. One that has a status keeps it, and a
// [rediscaps.ErrInvalid] is INVALID_ARGUMENT with its text. Any other failure is
// UNAVAILABLE, which leaves the choice to Envoy's failure_mode_deny.
func Status(err error) error {
	switch _, has := status.FromError(err); {
	case has:
		return err
	case errors.Is(err, rediscaps.ErrUnavailable):
	case errors.Is(err, rediscaps.ErrInvalid):
		return status.Error(codes.InvalidArgument, err.Error())
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(err).Err()
	}
	return status.Error(codes.Unavailable, "Service unavailable")
}

// Value returns the value of a descriptor's last entry with the given key.
func Value(descriptor *Descriptor, key string) (value string, ok bool) {
	for _, entry := range slices.Backward(descriptor.GetEntries()) {
		if entry.GetKey() == key {
			return entry.GetValue(), true
		}
	}
	return "", false
}
