package memstore_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Every test that uses eachStore runs on a local limiter too. This file has the rest.

func TestAfterARestartTheCallbacksReseedALocalLimiter(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, rig.FiveKinds(9), func(t *testing.T, g *rig.Gateway) {
		before := g.Start(g.WithTable)
		before.MustCreate(rig.AcmeTokens(2), 3)
		before.MustReserve(rig.AcmeTokens(1))
		assert.Equal(t, rig.ByLimit{"hourly": 0, "sliding": 0, "budget": 6, "projects": 3, "jobs": 0}, g.Start(g.WithTable).Taken(rig.Acme))
	})
}

func TestALocalCapFillsExactlyAndFollowsItsTable(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Projects(7)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = time.Second })
		assert.Equal(t, 7, rig.Granted(t, rig.Together(50, func(int) error { return p.Create(rig.Acme) })))
		assert.Empty(t, p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK))

		p.MustDelete(rig.Acme)
		p.MustReserve(rig.Acme) // It is abandoned.
		p.MustRefuse(rig.Acme)
		g.Advance(rig.GatewayLease)
		p.MustCreate(rig.Acme, 1)

		g.Table.Delete(rig.Acme) // Its Release is forgotten.
		p.MustRefuse(rig.Acme)
		g.Advance(rig.GatewayRecheck)
		p.MustCreate(rig.Acme, 1)
	})
}

func TestTheAdminHandlerPagesThroughALocalLimiter(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Hourly(9)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		var want []rediscaps.Key
		for i, tenant := range []string{"b", "a} *", "ab", "a"} {
			p.MustCreate(rediscaps.For(tenant), 9-i)
			want = append(want, rig.ShopKey("hourly", tenant))
		}
		rig.AssertAdminPages(t, p, "/nearest?", want)
		rig.AssertAdminPages(t, p, "/counters?tenant=a", want[3:])
		p.MustSetLimits(rig.Hourly(20))
		assert.Contains(t, rig.AskAdmin(p, http.MethodGet, "/limits").Body.String(), "20")
	})
}

func TestALocalSizeLimiterFollowsItsPlan(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		plan := rig.NewSizePlan(5)
		sizes, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{rig.UploadLimit(1)}, MaxFunc: plan.MaxOf})
		require.NoError(t, err)
		upload := func(size int) int {
			request := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", size)))
			response := httptest.NewRecorder()
			sizes.Middleware(rig.AlwaysAcme)(http.HandlerFunc(rig.EchoUpload)).ServeHTTP(response, request)
			return response.Code
		}
		assert.Equal(t, []int{http.StatusOK, http.StatusRequestEntityTooLarge}, []int{upload(5), upload(6)})
		assert.EqualValues(t, 1, plan.Calls.Load())

		plan.Most.Store(6)
		time.Sleep(rig.RecheckAfter)
		assert.Equal(t, http.StatusOK, upload(6))
		for _, lower := range []func(context.Context) error{
			func(context.Context) error { time.Sleep(rig.RefreshEvery); return nil },
			func(ctx context.Context) error { return sizes.Refresh(ctx, rig.Acme) },
			func(ctx context.Context) error { return sizes.RefreshTenant(ctx, "acme") },
			func(context.Context) error { return sizes.SetLimits([]rediscaps.Limit{rig.UploadLimit(2)}) },
		} {
			most := int(plan.Most.Add(-1))
			require.NoError(t, lower(t.Context()))
			assert.Equal(t, []int{http.StatusOK, http.StatusRequestEntityTooLarge}, []int{upload(most), upload(most + 1)})
		}
	})
}

// listJournal cannot be compared. Its methods are never called.
type listJournal struct {
	rediscaps.Journal
	_ []byte
}

func TestAJournalThatCannotServeIsAnErrConfig(t *testing.T) {
	t.Parallel()
	cfg := rediscaps.CountConfig{Limits: []rediscaps.Limit{{Namespace: "shop", Name: "calls", Window: time.Hour}}}
	for cause, journal := range map[string]rediscaps.Journal{"pass a pointer": listJournal{}, "is a nil": (*listJournal)(nil)} {
		cfg.Journal = journal
		_, err := rediscaps.NewLocalCountLimiter(cfg)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, cause)
	}
	_, err := rediscaps.NewCountLimiter(rig.NewServer(t).Admin, cfg)
	require.ErrorContains(t, err, "Journal is for NewLocalCountLimiter")
}
