package rediscaps_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Every test that uses eachStore runs on a local limiter too. This file has the rest.

func TestAfterARestartTheCallbacksReseedALocalLimiter(t *testing.T) {
	t.Parallel()
	onLocalStore(t, fiveKinds(9), func(t *testing.T, g *gateway) {
		before := g.start(g.withTable)
		before.mustCreate(acmeTokens(2), 3)
		before.mustReserve(acmeTokens(1))
		assert.Equal(t, byLimit{"hourly": 0, "sliding": 0, "budget": 6, "projects": 3, "jobs": 0}, g.start(g.withTable).taken(acme))
	})
}

func TestALocalCapFillsExactlyAndFollowsItsTable(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{projects(7)}, func(t *testing.T, g *gateway) {
		p := g.start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = time.Second })
		assert.Equal(t, 7, granted(t, together(50, func(int) error { return p.create(acme) })))
		assert.Empty(t, p.events.of(rediscaps.OpPrefetch, rediscaps.OutcomeOK))

		p.mustDelete(acme)
		p.mustReserve(acme) // It is abandoned.
		p.mustRefuse(acme)
		g.advance(gatewayLease)
		p.mustCreate(acme, 1)

		g.table.Delete(acme) // Its Release is forgotten.
		p.mustRefuse(acme)
		g.advance(gatewayRecheck)
		p.mustCreate(acme, 1)
	})
}

func TestTheAdminHandlerPagesThroughALocalLimiter(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{hourly(9)}, func(t *testing.T, g *gateway) {
		p := g.start()
		var want []rediscaps.Key
		for i, tenant := range []string{"b", "a} *", "ab", "a"} {
			p.mustCreate(rediscaps.For(tenant), 9-i)
			want = append(want, shopKey("hourly", tenant))
		}
		assertAdminPages(t, p, "/nearest?", want)
		assertAdminPages(t, p, "/counters?tenant=a", want[3:])
		p.mustSetLimits(hourly(20))
		assert.Contains(t, askAdmin(p, http.MethodGet, "/limits").Body.String(), "20")
	})
}

func TestALocalSizeLimiterFollowsItsPlan(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		plan := newSizePlan(5)
		sizes, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{uploadLimit(1)}, MaxFunc: plan.maxOf})
		require.NoError(t, err)
		upload := func(size int) int {
			request := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", size)))
			response := httptest.NewRecorder()
			sizes.Middleware(alwaysAcme)(http.HandlerFunc(echoUpload)).ServeHTTP(response, request)
			return response.Code
		}
		assert.Equal(t, []int{http.StatusOK, http.StatusRequestEntityTooLarge}, []int{upload(5), upload(6)})
		assert.EqualValues(t, 1, plan.calls.Load())

		plan.most.Store(6)
		time.Sleep(recheckAfter)
		assert.Equal(t, http.StatusOK, upload(6))
		for _, lower := range []func(context.Context) error{
			func(context.Context) error { time.Sleep(refreshEvery); return nil },
			func(ctx context.Context) error { return sizes.Refresh(ctx, acme) },
			func(ctx context.Context) error { return sizes.RefreshTenant(ctx, "acme") },
			func(context.Context) error { return sizes.SetLimits([]rediscaps.Limit{uploadLimit(2)}) },
		} {
			most := int(plan.most.Add(-1))
			require.NoError(t, lower(t.Context()))
			assert.Equal(t, []int{http.StatusOK, http.StatusRequestEntityTooLarge}, []int{upload(most), upload(most + 1)})
		}
	})
}
