package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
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
		Counter: rediscaps.Counter{Key: key, Max: 3, Used: 2, Window: window}, Requested: 2, RetryAfter: retryAfter,
	}
}

// teapotError is a user's error with a status of its own.
type teapotError struct{}

func (teapotError) Error() string   { return "short and stout" }
func (teapotError) HTTPStatus() int { return http.StatusTeapot }

func TestEachErrorHasItsHTTPStatus(t *testing.T) {
	t.Parallel()
	refusal := problemRefusal("acme", 0, 0)
	for status, errs := range map[int][]error{
		400: {rediscaps.ErrInvalid},
		401: {rediscaps.WithStatus(rig.ErrDatabase, 401), rediscaps.WithStatus(teapotError{}, 401)},
		402: {refusal, rediscaps.ErrLimitExceeded, rediscaps.WithStatus(refusal, 200), rediscaps.WithStatus(refusal, 600)},
		403: {rediscaps.WithStatus(refusal, 403)},
		404: {rediscaps.ErrNotFound},
		413: {&rediscaps.SizeError{}, rediscaps.ErrTooLarge},
		418: {teapotError{}, errors.Join(rediscaps.ErrUnavailable, teapotError{})},
		429: {problemRefusal("acme", time.Minute, 0)},
		499: {context.Canceled},
		500: {rig.ErrDatabase, rediscaps.ErrConfig, rediscaps.ErrOverrun},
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
	t.Parallel()
	err := rediscaps.WithStatus(rig.ErrDatabase, http.StatusNotFound)
	assert.ErrorIs(t, err, rig.ErrDatabase)
	assert.EqualError(t, err, rig.ErrDatabase.Error())
	assert.NoError(t, rediscaps.WithStatus(nil, http.StatusNotFound))
}

func TestWriteErrorExplainsARefusal(t *testing.T) {
	t.Parallel()
	w := problemFor(problemRefusal("acme", 0, 0))
	assert.Equal(t, http.Header{
		"Content-Type": {"application/problem+json"}, "X-Content-Type-Options": {"nosniff"}, "Cache-Control": {"no-store"},
	}, w.Header())
	assert.JSONEq(t, `{"type": "about:blank", "title": "Payment Required", "status": 402,
		"detail": "The limit \"projects\" is reached: 2 of 3 used, 2 requested.",
		"limit": "projects", "max": 3, "used": 2, "requested": 2}`, w.Body.String())
}

func TestWriteErrorHidesTheUsageOfAGlobalLimit(t *testing.T) {
	t.Parallel()
	assert.JSONEq(t, `{"type": "about:blank", "title": "Payment Required", "status": 402,
		"detail": "The limit \"projects\" is reached.", "limit": "projects"}`, problemFor(problemRefusal("", 0, 0)).Body.String())
}

func TestWriteErrorRoundsRetryAfterUp(t *testing.T) {
	t.Parallel()
	for wait, want := range map[time.Duration]string{0: "", time.Millisecond: "1", time.Second: "1", 1001 * time.Millisecond: "2"} {
		assert.Equal(t, want, problemFor(problemRefusal("acme", time.Minute, wait)).Header().Get("Retry-After"))
	}
}

func TestWriteErrorNeverLeaksInternalText(t *testing.T) {
	t.Parallel()
	secret := errors.New("secret")
	invalid := rig.StartSizes(rig.NewServer(t), nil, rig.UploadLimit(1)).CheckSize(-1)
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

func TestARequestLargerThanTheWholeLimitIsToldSo(t *testing.T) {
	t.Parallel()
	for want, limit := range map[string]rediscaps.Limit{
		`The request is larger than the limit "projects" allows: 2 requested, and the most is 1.`:          rig.Projects(1),
		`The request is larger than the limit "per 1h0m0s" allows: 2 requested, and the most is 0 per 1h.`: windowOverHTTP(0, time.Hour),
		`The request is larger than the limit "projects" allows.`:                                          rig.AsGlobal(rig.Projects(1)),
	} {
		assert.Equal(t, want, rediscaps.Explain(rig.NewShop(t, limit).Start().MustRefuse(rig.Acme.N(2))))
	}
}

func TestAHangUpHasATitle(t *testing.T) {
	t.Parallel()
	assert.JSONEq(t, `{"type": "about:blank", "title": "Client Closed Request", "status": 499}`, problemFor(context.Canceled).Body.String())
}

func TestErrNotFoundFromACallbackIsA404(t *testing.T) {
	t.Parallel()
	for _, callback := range []string{"MaxFunc", "Counter"} {
		for _, state := range []string{"new", "cached", "Redis is down"} {
			t.Run(callback+"/"+state, func(t *testing.T) {
				s := rig.NewShop(t, rig.Projects(5))
				var deleted atomic.Bool
				answer := func(from string, n int64) (int64, error) {
					if deleted.Load() && from == callback {
						return 0, fmt.Errorf("tenant: %w", rediscaps.ErrNotFound)
					}
					return n, nil
				}
				p := s.Start(func(cfg *rediscaps.CountConfig) {
					cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return answer("MaxFunc", 5) }
					cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { return answer("Counter", 0) }
				})
				if state == "cached" {
					p.MustCreate(rig.Acme, 1)
					s.Advance(rig.RefreshEvery)
				}
				p.SetDown(state == "Redis is down")
				deleted.Store(true)
				for range 3 {
					assert.Equal(t, http.StatusNotFound, rediscaps.StatusCode(p.Create(rig.Acme)))
				}
			})
		}
	}
}

func TestNoErrorRepeatsAHugeInput(t *testing.T) {
	t.Parallel()
	huge := strings.Repeat("é", 1<<19)
	p := rig.NewShop(t, rig.Projects(1)).Start()
	key := rig.ShopKey("projects", "acme")
	_, noAttribute := rediscaps.Limit{Name: huge, Conditions: []rediscaps.Condition{rediscaps.Equals(huge, "")}}.Applies(rig.Acme)
	admin := httptest.NewRecorder()
	p.AdminHandler().ServeHTTP(admin, httptest.NewRequest(http.MethodGet, "/nearest?"+strings.Repeat("x", 1<<20), nil))
	for name, err := range map[string]error{
		"NFor":      p.Create(rig.Acme.NFor(huge, 1)),
		"CommitFor": p.MustReserve(rig.Acme).CommitFor(t.Context(), map[string]int64{huge: 1}),
		"limit":     p.Reset(t.Context(), rig.ShopKey(huge, "acme")),
		"namespace": p.Reset(t.Context(), rediscaps.Key{Namespace: rediscaps.Namespace(huge)}),
		"variable":  p.Reset(t.Context(), key.With(huge, huge)),
		"value": p.SetLimits([]rediscaps.Limit{
			{Namespace: "shop", Name: "x", Conditions: []rediscaps.Condition{rediscaps.Equals("kind", huge+"\xff")}},
		}),
		"Applies": noAttribute,
		"admin":   errors.New(admin.Body.String()),
		"log":     errors.New(slogged(slog.LevelWarn, rediscaps.Event{Outcome: rediscaps.OutcomeFallback, Counter: rediscaps.Counter{Key: rig.ShopKey("x", huge)}})),
	} {
		require.Error(t, err, name)
		require.Less(t, len(err.Error()), 1000, name)
		assert.Regexp(t, `\.\.\. \(104857[67] bytes\)`, err.Error(), name)
	}
}
