package capsgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsgrpc"
)

func TestErrorGivesACodeAndKeepsTheCauseFromTheClient(t *testing.T) {
	secret := errors.New("secret")
	both := func(a, b error) error { return fmt.Errorf("%w: %w", a, b) }
	for want, errs := range map[codes.Code][]error{
		codes.Internal: {secret, both(rediscaps.ErrConfig, secret), rediscaps.WithStatus(secret, http.StatusBadGateway)},
		codes.Unavailable: {
			both(rediscaps.ErrUnavailable, status.Error(codes.NotFound, "secret")),
			both(rediscaps.ErrUnavailable, context.DeadlineExceeded),
			both(rediscaps.ErrUnavailable, &rediscaps.LimitError{}),
		},
		codes.ResourceExhausted:  {both(secret, &rediscaps.LimitError{}), both(secret, rediscaps.ErrTooLarge)},
		codes.InvalidArgument:    {both(rediscaps.ErrInvalid, secret)},
		codes.Canceled:           {both(secret, context.Canceled), rediscaps.WithStatus(secret, 499)},
		codes.DeadlineExceeded:   {both(secret, context.DeadlineExceeded)},
		codes.AlreadyExists:      {both(secret, status.Error(codes.AlreadyExists, "taken")), both(secret, &rediscaps.DuplicateError{ID: "secret"}), rediscaps.ErrDuplicate},
		codes.Aborted:            {both(secret, &rediscaps.DuplicateError{Running: true}), rediscaps.WithStatus(secret, http.StatusConflict)},
		codes.Unauthenticated:    {rediscaps.WithStatus(secret, http.StatusUnauthorized)},
		codes.NotFound:           {rediscaps.WithStatus(secret, http.StatusNotFound), both(rediscaps.ErrNotFound, secret)},
		codes.FailedPrecondition: {rediscaps.WithStatus(secret, http.StatusLocked)},
	} {
		for _, err := range errs {
			mapped := capsgrpc.Error(err)
			assert.ErrorIs(t, mapped, err)
			for _, sent := range []error{mapped, capsgrpc.Error(mapped), fmt.Errorf("wrapped: %w", mapped)} {
				assert.Equal(t, want, status.Code(sent), err)
				assert.NotContains(t, status.Convert(sent).Message(), "secret")
			}
		}
	}
	assert.NoError(t, capsgrpc.Error(nil))
}

func TestABudgetsRefusalSaysWhenThePeriodEnds(t *testing.T) {
	violation, retry := refusalOf(t, status.Convert(capsgrpc.Error(&rediscaps.LimitError{
		Counter: rediscaps.Counter{
			Key: rediscaps.Key{Limit: "tokens", Tenant: "acme"}, Max: 10, Used: 10, PeriodEnd: time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC),
		},
		Requested: 1, RetryAfter: 48 * time.Hour,
	})))
	assert.Contains(t, violation.GetDescription(), "The period ends at 2027-02-01T00:00:00Z.")
	assert.Equal(t, 48*time.Hour, retry.GetRetryDelay().AsDuration())
}

func TestAConcurrentRefusalThatCanNeverFitHasNoRetryInfo(t *testing.T) {
	violation, retry := refusalOf(t, status.Convert(capsgrpc.Error(&rediscaps.LimitError{
		Counter:   rediscaps.Counter{Key: rediscaps.Key{Limit: "exports", Tenant: "acme"}, Max: 2, Reserved: 2, Concurrent: true},
		Requested: 3,
	})))
	assert.Contains(t, violation.GetDescription(), "the most is 2 at a time")
	assert.Nil(t, retry)
}
