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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// tokenBucket gains a token every ten minutes.
func tokenBucket(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "bucket", Max: limit, Window: time.Duration(limit) * 10 * time.Minute, Refill: true}
}

func TestABucketAdmitsABurstAndThenItsRate(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{tokenBucket(6)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		spend := func(int) error { return p.Spend(t.Context(), rig.Acme) }
		assert.Equal(t, 6, rig.Granted(t, rig.Together(20, spend)))

		g.Advance(25 * time.Minute)
		refusal := p.MustRefuse(rig.Acme.N(4))
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.Equal(t, []int64{6, 4}, []int64{refusal.Counter.Max, refusal.Counter.Used})
		rig.AssertNearly(t, 15*time.Minute, refusal.RetryAfter)
		rig.AssertNearly(t, 35*time.Minute, refusal.Counter.ResetsIn)
		assert.Zero(t, p.MustRefuse(rig.Acme.N(7)).RetryAfter, "it can never fit")
		assert.Equal(t, 2, rig.Granted(t, rig.Together(20, spend)))

		require.NoError(t, p.Reset(t.Context(), rig.ShopKey("bucket", "acme")))
		assert.Equal(t, 6, rig.Granted(t, rig.Together(20, spend)))
	})
}

func TestABucketTakesAReport(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.InTokens(tokenBucket(100))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustUseTokens(90, 20)
		assert.Equal(t, rig.ByLimit{"bucket": 20}, p.Taken(rig.Acme))
		p.MustUseTokens(10, 130)
		rig.AssertNearly(t, 510*time.Minute, p.MustRefuse(rig.AcmeTokens(0)).RetryAfter)
	})
}

func TestABucketRefillsAtItsPlansRate(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.ForPro(tokenBucket(6), 60)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.PlansOf("acme", "pro").Use)
		p.MustCreate(rig.Acme.N(60), 1)
		g.Advance(10*time.Minute + time.Second)
		assert.EqualValues(t, 10, p.MustAvailable(rig.Acme))
	})
}

func TestAWaitForABucketEndsWithItsNextToken(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{tokenBucket(2)}, func(t *testing.T, g *rig.Gateway) {
		p, began := g.Start(), time.Now()
		for range 5 {
			require.NoError(t, p.Spend(t.Context(), rig.Acme.Wait(time.Hour)))
		}
		assert.InDelta(t, 30, time.Since(began).Minutes(), 1)
	})
}

func TestABucketFailsAsAWindowDoesWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, tokenBucket(1)).Start()
	p.SetDown(true)
	require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable)
	p.MustSetLimits(rig.AsFailOpen(tokenBucket(1)))
	p.MustCreate(rig.Acme, 3)
}

func TestABucketShowsInTheHeadersAndTheAdminPages(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.ForPro(tokenBucket(6), 2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.PlansOf("acme", "pro").Use)
		get := func(h http.Handler, path string) *httptest.ResponseRecorder {
			w := httptest.NewRecorder()
			h.ServeHTTP(w, httptest.NewRequestWithContext(context.Background(), http.MethodGet, path, nil))
			return w
		}
		limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return rig.Acme, nil })(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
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
		g.Advance(time.Hour)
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

func TestABucketTakesARecordAndARefund(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{tokenBucket(6)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.Record(t.Context(), rig.Acme.N(8).ID("a").At(g.Now().Add(-time.Minute))))
		require.NoError(t, p.Record(t.Context(), rig.Acme.N(8).At(g.Now().Add(-2*time.Hour))))
		assert.Equal(t, rig.ByLimit{"bucket": 8}, p.Taken(rig.Acme), "usage from before the last Window is passed over")

		g.Advance(61 * time.Minute)
		p.MustCreate(rig.Acme.N(4), 1)
		require.NoError(t, p.Refund(t.Context(), rig.Acme.ID("a")))
		assert.Equal(t, rig.ByLimit{"bucket": 4}, p.Taken(rig.Acme), "the refill had brought back all but 2")
	})
}

func TestARememberedRefusalShortensNoWaitForABucket(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, tokenBucket(6)).Start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = 10 * time.Second })
	p.MustCreate(rig.Acme.N(6), 1)
	for _, n := range []int64{1, 3, 3, 2} {
		rig.AssertNearly(t, time.Duration(n)*10*time.Minute, p.MustRefuse(rig.Acme.N(n)).RetryAfter)
	}
}
