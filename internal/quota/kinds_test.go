package quota_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// This file has what holds for all five kinds of limit.

// withOneChanged runs test for each of fiveKinds, with that one changed.
func withOneChanged(t *testing.T, change func(rediscaps.Limit) rediscaps.Limit, test func(t *testing.T, g *rig.Gateway, name string)) {
	t.Helper()
	for i, limit := range rig.FiveKinds(50) {
		limits := rig.FiveKinds(50)
		limit.Max = 3
		limits[i] = change(limit)
		t.Run(limit.Name, func(t *testing.T) {
			rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) { test(t, g, limit.Name) })
		})
	}
}

func allFiveTaken(n int64) rig.ByLimit {
	return rig.ByLimit{"hourly": n, "sliding": n, "budget": n, "projects": n, "jobs": n}
}

func TestTheFiveKindsAreChargedAllOrNothing(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(rediscaps.Limit) rediscaps.Limit{
		"own":    func(limit rediscaps.Limit) rediscaps.Limit { return limit },
		"global": rig.AsGlobal,
	} {
		t.Run(name, func(t *testing.T) {
			withOneChanged(t, change, func(t *testing.T, g *rig.Gateway, tight string) {
				p := g.Start()
				assert.Equal(t, 3, rig.Granted(t, rig.Together(20, func(int) error {
					_, err := p.Reserve(t.Context(), rig.AcmeTokens(1))
					return err
				})))
				assert.Equal(t, tight, p.RefusedBy(rig.AcmeTokens(1)))
				assert.Equal(t, allFiveTaken(3), p.Taken(rig.Acme))
				assert.Zero(t, p.MustAvailable(rig.Acme))
				assert.Equal(t, name == "own", p.Create(rediscaps.For("other").NFor("tokens", 1)) == nil)
			})
		})
	}
}

func TestAShadowOfAnyKindCountsAndNeverRefuses(t *testing.T) {
	t.Parallel()
	withOneChanged(t, rig.AsShadow, func(t *testing.T, g *rig.Gateway, shadow string) {
		p := g.Start()
		for range 5 {
			p.MustReserve(rig.AcmeTokens(1))
		}
		assert.Equal(t, allFiveTaken(5), p.Taken(rig.Acme))
		assert.EqualValues(t, 45, p.MustAvailable(rig.Acme))
		refusals := p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused)
		require.Len(t, refusals, 2)
		assert.Equal(t, shadow, refusals[0].Counter.Key.Limit)
	})
}

func TestEveryKindTakesVariablesAndConditions(t *testing.T) {
	t.Parallel()
	byUser := func(limit rediscaps.Limit) rediscaps.Limit {
		return rig.OnlyIf(rig.SplitBy(limit, "user"), rediscaps.Has("user"))
	}
	withOneChanged(t, byUser, func(t *testing.T, g *rig.Gateway, split string) {
		p, three := g.Start(), rig.AcmeTokens(3).N(3)
		for _, req := range []rediscaps.Request{three, three, three.With("user", "ann"), three.With("user", "bob")} {
			p.MustReserve(req)
		}
		assert.Equal(t, rig.ShopKey(split, "acme").With("user", "ann"), p.MustRefuse(three.With("user", "ann")).Counter.Key)
	})
}

func TestANewPlanKeepsWhatEveryKindHasCounted(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.SlidingHour(1), rig.JobsAtOnce(1), rig.TokenBudget(1)} {
		rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			p, two := g.Start(g.WithPlans), rig.Acme.NFor(limit.Name, 2)
			g.SetPlan("acme", rediscaps.Unlimited)
			p.MustReserve(two)
			g.SetPlan("acme", 4)
			require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
			p.MustReserve(two)
			assert.EqualValues(t, 4, p.MustRefuse(two).Counter.Max)
			g.SetPlan("acme", 6)
			g.Advance(rig.GatewayRecheck)
			p.MustReserve(two)
			p.MustRefuse(two)
		})
	}
}

func TestSetLimitsKeepsCountersUnlessTheKindOrPeriodChanges(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(9), rig.SlidingHour(9), rig.TokenBudget(9), rig.JobsAtOnce(9)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.MustReserve(rig.AcmeTokens(2).N(2)).Commit(t.Context()))
		r := p.MustReserve(rig.AcmeTokens(1))
		p.MustSetLimits(rig.InTokens(rig.Hourly(5)), rig.InTokens(rig.SlidingHour(5)), rig.AsFailOpen(rig.TokenBudget(5)), rig.JobsAtOnce(5))
		assert.Equal(t, rig.ByLimit{"hourly": 3, "sliding": 3, "budget": 3, "jobs": 1}, p.Taken(rig.Acme))

		limits := p.Limits()
		limits[0].Sliding, limits[1].Sliding, limits[2].Period, limits[3].Concurrent = true, false, rediscaps.Week, false
		p.MustSetLimits(limits...)
		p.MustReport(r, 4) // It goes to the limits that granted it.
		assert.Equal(t, rig.ByLimit{"hourly": 0, "sliding": 0, "budget": 0, "jobs": 0}, p.Taken(rig.Acme))
	})
}

func TestEveryKindIsListedAndReset(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.FiveKinds(9), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustCreate(rig.AcmeTokens(1), 1)
		p.MustReserve(rig.AcmeTokens(1))
		want := make(map[rediscaps.Key]int64)
		for name, taken := range (rig.ByLimit{"hourly": 2, "sliding": 2, "budget": 2, "projects": 2, "jobs": 1}) {
			want[rig.ShopKey(name, "acme")] = taken
		}
		assert.Equal(t, want, rig.ListedUse(t, p.List(t.Context())))

		var page struct{ Counters []rediscaps.Counter }
		require.NoError(t, json.Unmarshal(rig.AskAdmin(p, http.MethodGet, "/counters?tenant=acme").Body.Bytes(), &page))
		require.Len(t, page.Counters, 5)
		assert.Equal(t, p.Budget(), page.Counters[0])
		assert.Equal(t, p.CounterOf(rig.Acme, "jobs"), page.Counters[2])

		for key := range want {
			require.NoError(t, p.Reset(t.Context(), key))
		}
		assert.Equal(t, rig.ByLimit{"hourly": 0, "sliding": 0, "budget": 1, "projects": 2, "jobs": 1}, p.Taken(rig.Acme))
		g.Advance(60 * rig.OneDay)
		assert.Empty(t, rig.ListedUse(t, p.List(t.Context())))
	})
}

func TestASizeLimiterRefusesTheFieldsOfUsageLimits(t *testing.T) {
	t.Parallel()
	for field, limit := range map[string]rediscaps.Limit{
		"Window": rig.SlidingHour(1), "Concurrent": rig.JobsAtOnce(1), "Period": rig.TokenBudget(1), "Unit": rig.InTokens(rig.Projects(1)),
		"Sliding": {Namespace: "shop", Name: "upload", Max: 1, Sliding: true},
	} {
		_, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}})
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, "Limits[0]."+field)
	}
}

// serveUsage sends req through the middleware, to a handler that reports used.
func serveUsage(p *rig.Process, req rediscaps.Request, unit string, used int64) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return req, nil })
	limited(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(p.Shop.T, p.Report(r.Context(), unit, used))
	})).ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", nil))
	return response
}

func rateLimitHeadersOf(response *httptest.ResponseRecorder) (values [4]string) {
	for i, name := range []string{"RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset", "Retry-After"} {
		values[i] = response.Header().Get(name)
	}
	return values
}

func TestMiddlewareDescribesABudget(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(1000), rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		g.AdvanceTo(rig.February.Add(-time.Hour))
		p := g.Start()
		assert.Equal(t, [4]string{"100", "70", "3600", ""}, rateLimitHeadersOf(serveUsage(p, rig.AcmeTokens(30), "tokens", 120)))
		response := serveUsage(p, rig.AcmeTokens(0), "tokens", 0)
		assert.Equal(t, [4]string{"100", "0", "3600", "3600"}, rateLimitHeadersOf(response))
		assert.JSONEq(t, `{
			"type": "about:blank", "title": "Payment Required", "status": 402,
			"detail": "The limit \"budget\" is reached: 120 of 100 used per period, 0 requested. The period ends at 2031-02-01T00:00:00Z.",
			"limit": "budget", "max": 100, "used": 120, "requested": 0, "period_end": "2031-02-01T00:00:00Z"
		}`, response.Body.String())
	})
}

func TestMiddlewareDescribesSlidingAndConcurrentLimits(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.SlidingHour(10), rig.JobsAtOnce(1)}, func(t *testing.T, g *rig.Gateway) {
		p, sliding := g.Start(), func(n int64) rediscaps.Request { return rig.Acme.NFor("sliding", n) }
		assert.Equal(t, [4]string{"10", "8", "3720", ""}, rateLimitHeadersOf(serveUsage(p, sliding(2), "sliding", 1)))
		g.Advance(10 * time.Minute)
		assert.Equal(t, [4]string{"10", "1", "3120", ""}, rateLimitHeadersOf(serveUsage(p, sliding(8), "sliding", 8)))
		assert.Equal(t, [4]string{"10", "1", "3720", "3720"}, rateLimitHeadersOf(serveUsage(p, sliding(5), "sliding", 0)))

		p.MustReserve(sliding(0))
		response := serveUsage(p, rig.Acme, "jobs", 0)
		assert.Equal(t, [4]string{"", "", "", "1"}, rateLimitHeadersOf(response))
		assert.JSONEq(t, `{
			"type": "about:blank", "title": "Too Many Requests", "status": 429,
			"detail": "The limit \"jobs\" is reached: 1 of 1 running, 1 requested.",
			"limit": "jobs", "max": 1, "used": 1, "requested": 1
		}`, response.Body.String())
	})
}

func TestAClientThatHangsUpPaysWhatWasReported(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, append(rig.TokenLimits(100), rig.JobsAtOnce(1)), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		ctx, hangUp := context.WithCancel(t.Context())
		limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return rig.AcmeTokens(50), nil })
		limited(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			hangUp()
			assert.NoError(t, p.Report(r.Context(), "tokens", 12))
		})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil))
		assert.Equal(t, rig.ByLimit{"hourly": 12, "sliding": 12, "budget": 12, "jobs": 0}, p.Taken(rig.Acme))
	})
}

func TestEachKindHasTheDocumentedMeaningInItsKey(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.FiveKinds(9)...)
	g.Start().MustReserve(rig.AcmeTokens(1))
	var want []string
	for name, lines := range map[string]string{
		"projects": "window 0", "hourly": "window 3600000", "sliding": "sliding\nwindow 3600000",
		"jobs": "concurrent\nwindow 0", "budget": "budget month\nwindow 0",
	} {
		want = append(want, fmt.Sprintf("rc1:{shop:acme}:c:%s:%.4x", name, sha256.Sum256([]byte(lines))))
	}
	assert.ElementsMatch(t, want, g.Keys())
}
