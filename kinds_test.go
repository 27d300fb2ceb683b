package rediscaps_test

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
)

// This file has what holds for all five kinds of limit.

// withOneChanged runs test for each of fiveKinds, with that one changed.
func withOneChanged(t *testing.T, change func(rediscaps.Limit) rediscaps.Limit, test func(t *testing.T, g *gateway, name string)) {
	t.Helper()
	for i, limit := range fiveKinds(50) {
		limits := fiveKinds(50)
		limit.Max = 3
		limits[i] = change(limit)
		t.Run(limit.Name, func(t *testing.T) {
			eachStore(t, limits, func(t *testing.T, g *gateway) { test(t, g, limit.Name) })
		})
	}
}

func allFiveTaken(n int64) byLimit {
	return byLimit{"hourly": n, "sliding": n, "budget": n, "projects": n, "jobs": n}
}

func TestTheFiveKindsAreChargedAllOrNothing(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(rediscaps.Limit) rediscaps.Limit{
		"own":    func(limit rediscaps.Limit) rediscaps.Limit { return limit },
		"global": asGlobal,
	} {
		t.Run(name, func(t *testing.T) {
			withOneChanged(t, change, func(t *testing.T, g *gateway, tight string) {
				p := g.start()
				assert.Equal(t, 3, granted(t, together(20, func(int) error {
					_, err := p.Reserve(t.Context(), acmeTokens(1))
					return err
				})))
				assert.Equal(t, tight, p.refusedBy(acmeTokens(1)))
				assert.Equal(t, allFiveTaken(3), p.taken(acme))
				assert.Zero(t, p.available(acme))
				assert.Equal(t, name == "own", p.create(rediscaps.For("other").NFor("tokens", 1)) == nil)
			})
		})
	}
}

func TestAShadowOfAnyKindCountsAndNeverRefuses(t *testing.T) {
	t.Parallel()
	withOneChanged(t, asShadow, func(t *testing.T, g *gateway, shadow string) {
		p := g.start()
		for range 5 {
			p.mustReserve(acmeTokens(1))
		}
		assert.Equal(t, allFiveTaken(5), p.taken(acme))
		assert.EqualValues(t, 45, p.available(acme))
		refusals := p.events.of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused)
		require.Len(t, refusals, 2)
		assert.Equal(t, shadow, refusals[0].Counter.Key.Limit)
	})
}

func TestEveryKindTakesVariablesAndConditions(t *testing.T) {
	t.Parallel()
	byUser := func(limit rediscaps.Limit) rediscaps.Limit {
		return onlyIf(splitBy(limit, "user"), rediscaps.Has("user"))
	}
	withOneChanged(t, byUser, func(t *testing.T, g *gateway, split string) {
		p, three := g.start(), acmeTokens(3).N(3)
		for _, req := range []rediscaps.Request{three, three, three.With("user", "ann"), three.With("user", "bob")} {
			p.mustReserve(req)
		}
		assert.Equal(t, shopKey(split, "acme").With("user", "ann"), p.mustRefuse(three.With("user", "ann")).Counter.Key)
	})
}

func TestANewPlanKeepsWhatEveryKindHasCounted(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{slidingHour(1), jobsAtOnce(1), tokenBudget(1)} {
		eachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			p, two := g.start(g.withPlans), acme.NFor(limit.Name, 2)
			g.setPlan("acme", rediscaps.Unlimited)
			p.mustReserve(two)
			g.setPlan("acme", 4)
			require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
			p.mustReserve(two)
			assert.EqualValues(t, 4, p.mustRefuse(two).Counter.Max)
			g.setPlan("acme", 6)
			g.advance(gatewayRecheck)
			p.mustReserve(two)
			p.mustRefuse(two)
		})
	}
}

func TestSetLimitsKeepsCountersUnlessTheKindOrPeriodChanges(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{hourly(9), slidingHour(9), tokenBudget(9), jobsAtOnce(9)}, func(t *testing.T, g *gateway) {
		p := g.start()
		require.NoError(t, p.mustReserve(acmeTokens(2).N(2)).Commit(t.Context()))
		r := p.mustReserve(acmeTokens(1))
		p.mustSetLimits(inTokens(hourly(5)), inTokens(slidingHour(5)), asFailOpen(tokenBudget(5)), jobsAtOnce(5))
		assert.Equal(t, byLimit{"hourly": 3, "sliding": 3, "budget": 3, "jobs": 1}, p.taken(acme))

		limits := p.Limits()
		limits[0].Sliding, limits[1].Sliding, limits[2].Period, limits[3].Concurrent = true, false, rediscaps.Week, false
		p.mustSetLimits(limits...)
		p.mustReport(r, 4) // It goes to the limits that granted it.
		assert.Equal(t, byLimit{"hourly": 0, "sliding": 0, "budget": 0, "jobs": 0}, p.taken(acme))
	})
}

func TestEveryKindIsListedAndReset(t *testing.T) {
	t.Parallel()
	eachStore(t, fiveKinds(9), func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustCreate(acmeTokens(1), 1)
		p.mustReserve(acmeTokens(1))
		want := make(map[rediscaps.Key]int64)
		for name, taken := range (byLimit{"hourly": 2, "sliding": 2, "budget": 2, "projects": 2, "jobs": 1}) {
			want[shopKey(name, "acme")] = taken
		}
		assert.Equal(t, want, listedUse(t, p.List(t.Context())))

		var page struct{ Counters []rediscaps.Counter }
		require.NoError(t, json.Unmarshal(askAdmin(p, http.MethodGet, "/counters?tenant=acme").Body.Bytes(), &page))
		require.Len(t, page.Counters, 5)
		assert.Equal(t, p.budget(), page.Counters[0])
		assert.Equal(t, p.counter(acme, "jobs"), page.Counters[2])

		for key := range want {
			require.NoError(t, p.Reset(t.Context(), key))
		}
		assert.Equal(t, byLimit{"hourly": 0, "sliding": 0, "budget": 1, "projects": 2, "jobs": 1}, p.taken(acme))
		g.advance(60 * oneDay)
		assert.Empty(t, listedUse(t, p.List(t.Context())))
	})
}

func TestASizeLimiterRefusesTheFieldsOfUsageLimits(t *testing.T) {
	t.Parallel()
	for field, limit := range map[string]rediscaps.Limit{
		"Window": slidingHour(1), "Concurrent": jobsAtOnce(1), "Period": tokenBudget(1), "Unit": inTokens(projects(1)),
		"Sliding": {Namespace: "shop", Name: "upload", Max: 1, Sliding: true},
	} {
		_, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}})
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, "Limits[0]."+field)
	}
}

// serveUsage sends req through the middleware, to a handler that reports used.
func serveUsage(p *process, req rediscaps.Request, unit string, used int64) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return req, nil })
	limited(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(p.shop.t, p.Report(r.Context(), unit, used))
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
	eachStore(t, []rediscaps.Limit{hourly(1000), tokenBudget(100)}, func(t *testing.T, g *gateway) {
		g.advanceTo(february.Add(-time.Hour))
		p := g.start()
		assert.Equal(t, [4]string{"100", "70", "3600", ""}, rateLimitHeadersOf(serveUsage(p, acmeTokens(30), "tokens", 120)))
		response := serveUsage(p, acmeTokens(0), "tokens", 0)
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
	onLocalStore(t, []rediscaps.Limit{slidingHour(10), jobsAtOnce(1)}, func(t *testing.T, g *gateway) {
		p, sliding := g.start(), func(n int64) rediscaps.Request { return acme.NFor("sliding", n) }
		assert.Equal(t, [4]string{"10", "8", "3720", ""}, rateLimitHeadersOf(serveUsage(p, sliding(2), "sliding", 1)))
		g.advance(10 * time.Minute)
		assert.Equal(t, [4]string{"10", "1", "3120", ""}, rateLimitHeadersOf(serveUsage(p, sliding(8), "sliding", 8)))
		assert.Equal(t, [4]string{"10", "1", "3720", "3720"}, rateLimitHeadersOf(serveUsage(p, sliding(5), "sliding", 0)))

		p.mustReserve(sliding(0))
		response := serveUsage(p, acme, "jobs", 0)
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
	eachStore(t, append(tokenLimits(100), jobsAtOnce(1)), func(t *testing.T, g *gateway) {
		p := g.start()
		ctx, hangUp := context.WithCancel(t.Context())
		limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return acmeTokens(50), nil })
		limited(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			hangUp()
			assert.NoError(t, p.Report(r.Context(), "tokens", 12))
		})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil))
		assert.Equal(t, byLimit{"hourly": 12, "sliding": 12, "budget": 12, "jobs": 0}, p.taken(acme))
	})
}

func TestEachKindHasTheDocumentedMeaningInItsKey(t *testing.T) {
	t.Parallel()
	g := newGateway(t, fiveKinds(9)...)
	g.start().mustReserve(acmeTokens(1))
	var want []string
	for name, lines := range map[string]string{
		"projects": "window 0", "hourly": "window 3600000", "sliding": "sliding\nwindow 3600000",
		"jobs": "concurrent\nwindow 0", "budget": "budget month\nwindow 0",
	} {
		want = append(want, fmt.Sprintf("rc1:{shop:acme}:c:%s:%.4x", name, sha256.Sum256([]byte(lines))))
	}
	assert.ElementsMatch(t, want, g.keys())
}
