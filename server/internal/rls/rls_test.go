package rls_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/rls"
)

func TestNoAddendIsOneHitAndNoDomainIsUnknown(t *testing.T) {
	var hits []uint64
	decide := rls.Decider(func(_ context.Context, req rls.Request) (rls.Decision, error) {
		hits = append(hits, req.Hits)
		return rls.Decision{OverLimit: req.Hits > 1}, nil
	})
	var got []string
	for _, in := range []*rlsv3.RateLimitRequest{{Domain: "shop"}, {Domain: "shop", HitsAddend: 7}, {}} {
		out, err := decide.ShouldRateLimit(t.Context(), in)
		require.NoError(t, err)
		got = append(got, out.GetOverallCode().String())
	}
	assert.Equal(t, []string{"OK", "OVER_LIMIT", "UNKNOWN"}, got)
	assert.Equal(t, []uint64{1, 7}, hits)
}

func TestOnlyTheCallersMistakeIsExplained(t *testing.T) {
	for err, want := range map[error]*status.Status{
		errors.New("secret"): status.New(codes.Unavailable, "Service unavailable"),
		errors.Join(rediscaps.ErrUnavailable, context.DeadlineExceeded): status.New(codes.Unavailable, "Service unavailable"),
		fmt.Errorf("%w: why", rediscaps.ErrInvalid):                     status.New(codes.InvalidArgument, "rediscaps: invalid request: why"),
		status.Error(codes.Unauthenticated, "who"):                      status.New(codes.Unauthenticated, "who"),
	} {
		assert.Equal(t, want.String(), status.Convert(rls.Status(err)).String())
	}
}
