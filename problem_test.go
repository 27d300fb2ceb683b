package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps"
)

func problemFor(err error) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	w.Header().Set("Content-Length", "1")
	rediscaps.WriteError(w, httptest.NewRequest(http.MethodPost, "/", nil), err)
	return w
}

func problemRefusal(tenant string, window, retryAfter time.Duration) *rediscaps.LimitError {
	key := rediscaps.Key{Namespace: "secret", Limit: "projects", Tenant: tenant}
	return &rediscaps.LimitError{
		Counter: rediscaps.Counter{Key: key, Max: 3, Used: 2, Window: window}, Requested: 4, RetryAfter: retryAfter,
	}
}

// teapotError is a user's error with a status of its own.
type teapotError struct{}

func (teapotError) Error() string   { return "short and stout" }
func (teapotError) HTTPStatus() int { return http.StatusTeapot }

func TestEachErrorHasItsHTTPStatus(t *testing.T) {
	refusal := problemRefusal("acme", 0, 0)
	for status, errs := range map[int][]error{
		400: {rediscaps.ErrInvalid},
		401: {rediscaps.WithStatus(errDatabase, 401), rediscaps.WithStatus(teapotError{}, 401)},
		402: {refusal, rediscaps.ErrLimitExceeded, rediscaps.WithStatus(refusal, 200), rediscaps.WithStatus(refusal, 600)},
		403: {rediscaps.WithStatus(refusal, 403)},
		404: {rediscaps.ErrNotFound},
		413: {&rediscaps.SizeError{}, rediscaps.ErrTooLarge},
		418: {teapotError{}, errors.Join(rediscaps.ErrUnavailable, teapotError{})},
		429: {problemRefusal("acme", time.Minute, 0)},
		500: {errDatabase, rediscaps.ErrConfig, rediscaps.ErrOverrun, context.Canceled},
		503: {rediscaps.ErrUnavailable, errors.Join(refusal, rediscaps.ErrUnavailable), errors.Join(rediscaps.ErrNotFound, rediscaps.ErrUnavailable)},
	} {
		for _, err := range errs {
			assert.Equal(t, status, rediscaps.StatusCode(err), err)
			assert.Equal(t, status, problemFor(fmt.Errorf("wrapped: %w", err)).Code, err)
		}
	}
	assert.Equal(t, http.StatusOK, rediscaps.StatusCode(nil))
}

func TestWithStatusChangesOnlyTheStatus(t *testing.T) {
	err := rediscaps.WithStatus(errDatabase, http.StatusNotFound)
	assert.ErrorIs(t, err, errDatabase)
	assert.EqualError(t, err, errDatabase.Error())
	assert.NoError(t, rediscaps.WithStatus(nil, http.StatusNotFound))
}

func TestWriteErrorExplainsARefusal(t *testing.T) {
	w := problemFor(problemRefusal("acme", 0, 0))
	assert.Equal(t, http.Header{
		"Content-Type": {"application/problem+json"}, "X-Content-Type-Options": {"nosniff"}, "Cache-Control": {"no-store"},
	}, w.Header())
	assert.JSONEq(t, `{"type": "about:blank", "title": "Payment Required", "status": 402,
		"detail": "The limit \"projects\" is reached: 2 of 3 used, 4 requested.",
		"limit": "projects", "max": 3, "used": 2, "requested": 4}`, w.Body.String())
}

func TestWriteErrorHidesTheUsageOfAGlobalLimit(t *testing.T) {
	assert.JSONEq(t, `{"type": "about:blank", "title": "Payment Required", "status": 402,
		"detail": "The limit \"projects\" is reached.", "limit": "projects"}`, problemFor(problemRefusal("", 0, 0)).Body.String())
}

func TestWriteErrorRoundsRetryAfterUp(t *testing.T) {
	for wait, want := range map[time.Duration]string{0: "", time.Millisecond: "1", time.Second: "1", 1001 * time.Millisecond: "2"} {
		assert.Equal(t, want, problemFor(problemRefusal("acme", time.Minute, wait)).Header().Get("Retry-After"))
	}
}

func TestWriteErrorNeverLeaksInternalText(t *testing.T) {
	secret := errors.New("secret")
	invalid := startSizes(newServer(t), nil, uploadLimit(1)).check(-1)
	assert.Contains(t, problemFor(invalid).Body.String(), "the size -1 is negative")

	for _, err := range []error{
		nil, rediscaps.ErrUnavailable, rediscaps.ErrConfig, rediscaps.ErrInvalid, rediscaps.ErrLimitExceeded,
		invalid, problemRefusal("secret", 0, 0), &rediscaps.SizeError{Key: rediscaps.Key{Tenant: "secret"}},
	} {
		err = errors.Join(secret, err)
		assert.NotContains(t, problemFor(err).Body.String(), "secret")
		assert.NotContains(t, problemFor(rediscaps.WithStatus(err, http.StatusUnauthorized)).Body.String(), "secret")
	}

	// A refusal that a callback met is not this request's.
	w := problemFor(errors.Join(rediscaps.ErrUnavailable, problemRefusal("other", time.Minute, time.Minute)))
	assert.JSONEq(t, `{"type": "about:blank", "title": "Service Unavailable", "status": 503}`, w.Body.String())
	assert.Empty(t, w.Header().Get("Retry-After"))
}
