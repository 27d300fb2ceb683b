package rediscaps_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// tokenBucket gains a token every ten minutes.
func tokenBucket(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "bucket", Max: limit, Window: time.Duration(limit) * 10 * time.Minute, Refill: true}
}

func TestABucketAdmitsABurstAndThenItsRate(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBucket(6)}, func(t *testing.T, g *gateway) {
		p := g.start()
		spend := func(int) error { return p.Spend(t.Context(), acme) }
		assert.Equal(t, 6, granted(t, together(20, spend)))

		g.advance(25 * time.Minute)
		refusal := p.mustRefuse(acme.N(4))
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.Equal(t, []int64{6, 4}, []int64{refusal.Counter.Max, refusal.Counter.Used})
		assertNearly(t, 15*time.Minute, refusal.RetryAfter)
		assertNearly(t, 35*time.Minute, refusal.Counter.ResetsIn)
		assert.Zero(t, p.mustRefuse(acme.N(7)).RetryAfter, "it can never fit")
		assert.Equal(t, 2, granted(t, together(20, spend)))

		require.NoError(t, p.Reset(t.Context(), shopKey("bucket", "acme")))
		assert.Equal(t, 6, granted(t, together(20, spend)))
	})
}

func TestABucketTakesAReport(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{inTokens(tokenBucket(100))}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustUseTokens(90, 20)
		assert.Equal(t, byLimit{"bucket": 20}, p.taken(acme))
		p.mustUseTokens(10, 130)
		assertNearly(t, 510*time.Minute, p.mustRefuse(acmeTokens(0)).RetryAfter)
	})
}

func TestABucketRefillsAtItsPlansRate(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{forPro(tokenBucket(6), 60)}, func(t *testing.T, g *gateway) {
		p := g.start(plansOf("acme", "pro").use)
		p.mustCreate(acme.N(60), 1)
		g.advance(10*time.Minute + time.Second)
		assert.EqualValues(t, 10, p.available(acme))
	})
}

func TestAWaitForABucketEndsWithItsNextToken(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{tokenBucket(2)}, func(t *testing.T, g *gateway) {
		p, began := g.start(), time.Now()
		for range 5 {
			require.NoError(t, p.Spend(t.Context(), acme.Wait(time.Hour)))
		}
		assert.InDelta(t, 30, time.Since(began).Minutes(), 1)
	})
}

func TestABucketFailsAsAWindowDoesWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := newShop(t, tokenBucket(1)).start()
	p.setDown(true)
	require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
	p.mustSetLimits(asFailOpen(tokenBucket(1)))
	p.mustCreate(acme, 3)
}

func TestABucketShowsInTheHeadersAndTheAdminPages(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{forPro(tokenBucket(6), 2)}, func(t *testing.T, g *gateway) {
		p := g.start(plansOf("acme", "pro").use)
		get := func(h http.Handler, path string) *httptest.ResponseRecorder {
			w := httptest.NewRecorder()
			h.ServeHTTP(w, httptest.NewRequestWithContext(context.Background(), http.MethodGet, path, nil))
			return w
		}
		limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return acme, nil })(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		for _, want := range [][]string{{"2", "1", "1800", ""}, {"2", "0", "3600", ""}, {"2", "0", "1800", "1800"}} {
			h := get(limited, "/").Header()
			assert.Equal(t, want, []string{h.Get("RateLimit-Limit"), h.Get("RateLimit-Remaining"), h.Get("RateLimit-Reset"), h.Get("Retry-After")})
		}

		limits := get(p.AdminHandler(), "/limits").Body.String()
		assert.JSONEq(t, `{"limits": [{"namespace": "shop", "name": "bucket", "max": 6, "plans": {"pro": 2}, "window": "1h", "refill": true}]}`, limits)
		var read struct{ Limits []rediscaps.Limit }
		require.NoError(t, json.Unmarshal([]byte(limits), &read))
		assert.Equal(t, p.Limits(), read.Limits)

		assert.Contains(t, get(p.AdminHandler(), "/nearest").Body.String(), `"max":2,"used":2,"reserved":0,"available":0,"window":"1h","resets_in":"1h"`)
		g.advance(time.Hour)
		assert.JSONEq(t, `{"counters": []}`, get(p.AdminHandler(), "/nearest").Body.String(), "a full bucket is not listed")
	})
}

func TestRefillNeedsAWindowThatDoesNotSlide(t *testing.T) {
	t.Parallel()
	for fields, want := range map[string]string{
		`"refill": true`:                                  "Refill needs a Window",
		`"refill": true, "period": "day"`:                 "Refill needs a Window",
		`"refill": true, "window": "1m", "sliding": true`: "both Refill and Sliding",
	} {
		_, err := rediscaps.ParseLimits([]byte("[" + limitWith(`"max": 1, `+fields) + "]"))
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, want)
	}
}
