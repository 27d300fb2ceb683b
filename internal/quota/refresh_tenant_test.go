package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// eachRefresher gives a test a limiter that serves, and one to refresh with: two
// processes on Redis, and then one local limiter as both.
func eachRefresher(t *testing.T, limits []rediscaps.Limit, test func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process)) {
	t.Run("Redis", func(t *testing.T) {
		t.Parallel()
		s, book := rig.NewShop(t, limits...), &rig.PlanBook{Most: 5}
		test(t, book, s.Start(book.Configure), s.Start(book.Configure))
	})
	t.Run("local", func(t *testing.T) {
		t.Parallel()
		s, book := rig.ShopOn(&rig.Server{T: t}, limits...), &rig.PlanBook{Most: 5}
		cfg := rediscaps.CountConfig{Limits: limits, Counter: s.Count}
		book.Configure(&cfg)
		limiter, err := rediscaps.NewLocalCountLimiter(cfg)
		require.NoError(t, err)
		p := &rig.Process{CountLimiter: limiter, Shop: s}
		test(t, book, p, p)
	})
}

func TestRefreshTenantGivesEveryUserTheNewPlan(t *testing.T) {
	t.Parallel()
	for kind, limit := range map[string]rediscaps.Limit{
		"cap": {}, "window": {Window: time.Hour}, "sliding": {Window: time.Hour, Sliding: true},
		"concurrent": {Concurrent: true}, "budget": {Period: rediscaps.Year}, "shadow": {Shadow: true},
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			eachRefresher(t, []rediscaps.Limit{rig.LimitOnEachUser(limit)}, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process) {
				const users = 15 // more than one batch
				for i := range users {
					serving.MustCreate(rig.AcmeUser(i), 1)
				}
				serving.MustReserve(rig.AcmeUser(0))
				held := serving.CounterOf(rig.AcmeUser(0), "keys")

				for _, most := range []int64{1, rediscaps.Unlimited, 0, 7} {
					book.Change(most, nil)
					require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
					for i := range users {
						require.Equal(t, most, serving.CounterOf(rig.AcmeUser(i), "keys").Max, "user %d", i)
					}
					if most == 1 {
						after := serving.CounterOf(rig.AcmeUser(0), "keys")
						assert.Equal(t, []int64{held.Used, held.Reserved}, []int64{after.Used, after.Reserved}, "the usage is kept")
					}
				}
			})
		})
	}
}

func TestRefreshTenantEndsAnUnlimitedPlan(t *testing.T) {
	t.Parallel()
	eachRefresher(t, []rediscaps.Limit{rig.LimitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process) {
		book.Change(rediscaps.Unlimited, nil)
		serving.MustCreate(rig.AcmeUser(0), 4)

		book.Change(3, nil)
		serving.MustCreate(rig.AcmeUser(0), 1) // The old plan is cached.
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		refusal := serving.MustRefuse(rig.AcmeUser(0))
		assert.Equal(t, []int64{5, 3}, []int64{refusal.Counter.Used, refusal.Counter.Max})
	})
}

func TestRefreshTenantFindsWritesThatWentAroundTheLimiter(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.LimitOnEachUser(rediscaps.Limit{Max: 5}))
	p := s.Start()
	p.MustCreate(rig.AcmeUser(0), 1)
	s.Table.Insert(rig.AcmeUser(0).N(4))
	require.NoError(t, s.Start().RefreshTenant(t.Context(), "acme"))
	p.MustRefuse(rig.AcmeUser(0))
}

func TestRefreshTenantTouchesNoOtherTenantAndNoGlobalCounter(t *testing.T) {
	t.Parallel()
	names := []string{
		"a", "A", "ab", "*", "a*", "?", "[a]", "[^x]", `\`, `\a`, "a}", "}", "{a}", "a}:c", "a:b", "%61", "%", "a\x00", "a\n", "\xff", "é", " a",
	}
	limits := []rediscaps.Limit{rig.LimitOnEachUser(rediscaps.Limit{}), {Namespace: "shop", Name: "system", Global: true}}
	eachRefresher(t, limits, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process) {
		book.Change(100, nil)
		for _, name := range names {
			serving.MustCreate(rediscaps.For(name).With("user", name), 1)
		}
		for _, name := range names {
			book.Change(100, nil)
			require.NoError(t, billing.RefreshTenant(t.Context(), name))
			own := rediscaps.Key{Namespace: "shop", Limit: "keys", Tenant: name}.With("user", name)
			assert.Equal(t, []rediscaps.Key{own}, book.AskedFor(), "tenant %q", name)
		}

		book.Change(100, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "nobody"))
		for _, name := range names {
			serving.MustCreate(rediscaps.For(name).With("user", name), 1)
		}
		assert.Empty(t, book.AskedFor(), "nothing was left stale")
	})
}

func TestRefreshTenantOfASizeLimiter(t *testing.T) {
	t.Parallel()
	limit := rig.LimitOnEachUser(rediscaps.Limit{})
	test := func(t *testing.T, book *rig.PlanBook, serving, billing *rediscaps.SizeLimiter) {
		other := rediscaps.For("acme2").With("user", "0")
		book.Change(rediscaps.Unlimited, nil)
		for _, req := range []rediscaps.Request{rig.AcmeUser(0), rig.AcmeUser(1), other} {
			require.NoError(t, serving.Check(t.Context(), req, 100))
		}
		book.Change(10, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		assert.ErrorIs(t, serving.Check(t.Context(), rig.AcmeUser(0), 11), rediscaps.ErrTooLarge)
		assert.ErrorIs(t, serving.Check(t.Context(), rig.AcmeUser(1), 11), rediscaps.ErrTooLarge)
		assert.NoError(t, serving.Check(t.Context(), other, 11))

		book.Change(5, func(rediscaps.Key) error { return rig.ErrDatabase })
		assert.ErrorContains(t, billing.RefreshTenant(t.Context(), "acme"), "incomplete")
		book.Change(5, nil)
		assert.ErrorIs(t, serving.Check(t.Context(), rig.AcmeUser(0), 6), rediscaps.ErrTooLarge)
	}
	t.Run("Redis", func(t *testing.T) {
		server, book := rig.NewServer(t), new(rig.PlanBook)
		test(t, book, rig.StartSizes(server, book.MaxOf, limit).SizeLimiter, rig.StartSizes(server, book.MaxOf, limit).SizeLimiter)
	})
	t.Run("local", func(t *testing.T) {
		book := new(rig.PlanBook)
		limiter, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}, MaxFunc: book.MaxOf})
		require.NoError(t, err)
		test(t, book, limiter, limiter)
	})
}

// eachRefresherOfManyUsers starts a test with several batches of counters, each at 1 of 5.
func eachRefresherOfManyUsers(t *testing.T, test func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process, users int)) {
	eachRefresher(t, []rediscaps.Limit{rig.LimitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process) {
		const users = 40
		for i := range users {
			serving.MustCreate(rig.AcmeUser(i), 1)
		}
		test(t, book, serving, billing, users)
	})
}

func TestRefreshTenantCoversWhatVersion1Stored(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), rig.ShopWithVersion1(t)
	stores := rig.NewFormatStores(t, s, s.Dial())
	s.Table.Insert(rig.Acme.N(7))
	s.SetPlan("acme", 20)
	require.EqualValues(t, 3, stores.CounterOf(rig.FormatRequest, "projects").Used)
	require.NoError(t, stores.Sizes.Check(ctx, rig.Acme, 21))

	require.NoError(t, stores.RefreshTenant(ctx, "acme"))
	require.NoError(t, stores.Sizes.RefreshTenant(ctx, "acme"))
	capped := stores.CounterOf(rig.FormatRequest, "projects")
	assert.Equal(t, []int64{7, 3}, []int64{capped.Used, capped.Reserved})
	assert.EqualValues(t, 4, stores.CounterOf(rig.FormatRequest, "hourly").Used)
	assert.EqualValues(t, 1, stores.CounterOf(rig.FormatRequest, "all gpus").Used)
	require.ErrorIs(t, stores.Sizes.Check(ctx, rig.Acme, 21), rediscaps.ErrTooLarge)

	// The key also had a result for another default.
	require.NoError(t, stores.Sizes.SetLimits([]rediscaps.Limit{rig.CapNamed("upload", 2000)}))
	assert.ErrorIs(t, stores.Sizes.Check(ctx, rig.Acme, 21), rediscaps.ErrTooLarge)
}

func TestRefreshTenantSparesAFailingDatabaseAndStillDropsTheOldPlan(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process, users int) {
		book.Change(1, func(rediscaps.Key) error { return rig.ErrDatabase })
		err := billing.RefreshTenant(t.Context(), "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, rig.ErrDatabase)
		assert.ErrorContains(t, err, "incomplete")
		assert.Less(t, len(book.AskedFor()), users)

		for i := range users {
			require.ErrorIs(t, serving.Create(rig.AcmeUser(i)), rediscaps.ErrUnavailable, "user %d", i)
		}
		book.Change(1, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.MustRefuse(rig.AcmeUser(i))
		}
	})
}

func TestRefreshTenantGoesOnPastAUserWhoHasLeft(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process, users int) {
		book.Change(1, func(key rediscaps.Key) error {
			if key.Value("user") == "0" {
				return rediscaps.ErrNotFound
			}
			return nil
		})
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"), "no repeat would give another answer")
		assert.ErrorIs(t, serving.Create(rig.AcmeUser(0)), rediscaps.ErrNotFound)
		for i := 1; i < users; i++ {
			serving.MustRefuse(rig.AcmeUser(i))
		}

		book.Change(-1, nil)
		assert.ErrorIs(t, billing.RefreshTenant(t.Context(), "acme"), rediscaps.ErrConfig, "a mistake is no answer")
	})
}

func TestRefreshTenantStopsWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *rig.PlanBook, serving, billing *rig.Process, users int) {
		slow := rig.NewGate(t)
		book.Change(1, func(rediscaps.Key) error {
			slow.Pass()
			return nil
		})
		ctx, cancel := context.WithCancel(t.Context())
		refreshed := rig.Background(t, func() error { return billing.RefreshTenant(ctx, "acme") })
		slow.Await()
		cancel()
		for _, err := range []error{refreshed(), billing.RefreshTenant(ctx, "acme")} {
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorContains(t, err, "incomplete")
		}
		assert.Less(t, len(book.AskedFor()), users)

		slow.Open()
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.MustRefuse(rig.AcmeUser(i))
		}
	})
}

func TestRefreshTenantOutlastsAFirstRecountThatReadTheOldPlan(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, rig.LimitOnEachUser(rediscaps.Limit{})), &rig.PlanBook{Most: 5}
	serving, billing := s.Start(book.Configure), s.Start(book.Configure)
	counting := s.HoldCount()
	read := rig.Background(t, func() error {
		_, err := serving.Available(t.Context(), rig.AcmeUser(0))
		return err
	})
	counting.Await()

	book.Change(0, nil)
	waiting := billing.HoldAfter("begin")
	refreshed := rig.Background(t, func() error { return billing.RefreshTenant(t.Context(), "acme") })
	waiting.Await()
	waiting.Open()
	counting.Open()
	require.NoError(t, read())
	require.NoError(t, refreshed())
	serving.MustRefuse(rig.AcmeUser(0))
}

func TestRefreshTenantEndsThisProcesssBlocksAndRefusals(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, rig.LimitOnEachUser(rediscaps.Limit{Window: time.Hour})), &rig.PlanBook{Most: 10_000}
	p := s.Start(book.Configure, func(cfg *rediscaps.CountConfig) { cfg.Prefetch, cfg.Lease = time.Minute, time.Hour })
	p.MustCreate(rig.AcmeUser(0), 20)
	rig.Eventually(t, "a block is held", func() bool { return len(p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })

	book.Change(20, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.MustRefuse(rig.AcmeUser(0))
	book.Change(21, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.MustCreate(rig.AcmeUser(0), 1)
	require.NoError(t, p.Drain(t.Context()))
}

func TestRefreshTenantInAnOutageSaysThatItIsIncomplete(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, rig.LimitOnEachUser(rediscaps.Limit{})), &rig.PlanBook{Most: 5}
	serving := s.Start(book.Configure)
	serving.MustCreate(rig.AcmeUser(0), 1)
	book.Change(1, nil)

	before, midway := s.Start(book.Configure), s.Start(book.Configure)
	before.SetDown(true)
	midway.Once("begin", func(func() error) error {
		midway.SetDown(true)
		return rig.ErrSwitchedOff
	})
	for _, billing := range []*rig.Process{before, midway} {
		err := billing.RefreshTenant(t.Context(), "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorContains(t, err, "incomplete")
		assert.Len(t, billing.Events.Of(rediscaps.OpRefresh, rediscaps.OutcomeFailed), 1)
	}

	before.SetDown(false)
	require.NoError(t, before.RefreshTenant(t.Context(), "acme"))
	serving.MustRefuse(rig.AcmeUser(0))
}

// A cursor means nothing to the promoted replica, so the scan may miss counters.
// Those were counted on another server, and so are read again before their next use.
func TestRefreshTenantLeavesNoOldPlanAcrossASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := rig.StartSentinel(t)
	w := &rig.Wire{Client: client, Server: &rig.Server{T: t}, Sent: make(map[string][]any)}
	client.AddHook(w)
	rig.AddAcmeKeys(t, client) // The scan takes several pages.

	book := new(rig.PlanBook)
	cfg := rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.LimitOnEachUser(rediscaps.Limit{Window: time.Hour})}, Timeout: rig.Patience}
	book.Configure(&cfg)
	limiter, err := rediscaps.NewCountLimiter(client, cfg)
	require.NoError(t, err)
	everyUserHas := func(most int64) {
		for i := range 100 {
			counters, err := limiter.Counters(t.Context(), rig.AcmeUser(i))
			require.NoError(t, err)
			require.Equal(t, most, counters[0].Max, "user %d", i)
		}
	}
	for _, most := range []int64{5, 4} {
		book.Change(most, nil)
		require.NoError(t, limiter.RefreshTenant(t.Context(), "acme"))
		everyUserHas(most)
	}
	rig.Eventually(t, "the replica has every counter", func() bool { return d.Replica.Do("DBSIZE").Val() == d.Primary.Do("DBSIZE").Val() })

	book.Change(1, nil)
	begun := w.HoldAfter("scan")
	refreshed := rig.Background(t, func() error { return limiter.RefreshTenant(t.Context(), "acme") })
	begun.Await()
	d.Primary.Kill()
	require.Eventually(t, func() bool { return client.Del(t.Context(), "a write").Err() == nil }, 3*rig.Patience, 50*time.Millisecond)
	begun.Open()
	require.NoError(t, refreshed())
	everyUserHas(1)
}

func TestRefreshTenantRefusesABadTenantWithoutAskingRedis(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1)).Start()
	assert.Empty(t, p.During(func() {
		// The empty tenant would otherwise mean all of them.
		for _, tenant := range []string{"", string(make([]byte, rediscaps.MaxIDLength+1))} {
			assert.ErrorIs(t, p.RefreshTenant(t.Context(), tenant), rediscaps.ErrInvalid)
		}
	}))
}
