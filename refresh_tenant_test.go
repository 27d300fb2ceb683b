package rediscaps_test

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// planBook is a MaxFunc that gives every counter the same limit, and notes who asked.
type planBook struct {
	mu     sync.Mutex
	most   int64
	asked  []rediscaps.Key
	before func(rediscaps.Key) error // or nil
}

func (b *planBook) maxOf(_ context.Context, key rediscaps.Key, _ rediscaps.Limit) (int64, error) {
	b.mu.Lock()
	most, before := b.most, b.before
	b.asked = append(b.asked, key)
	b.mu.Unlock()
	if before != nil {
		return most, before(key)
	}
	return most, nil
}

// change sets the limit and the hook, and forgets who asked.
func (b *planBook) change(most int64, before func(rediscaps.Key) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.most, b.before, b.asked = most, before, nil
}

func (b *planBook) askedFor() []rediscaps.Key {
	b.mu.Lock()
	defer b.mu.Unlock()
	return append([]rediscaps.Key(nil), b.asked...)
}

// configure also keeps counts from ageing, so that only a refresh can bring a new plan.
func (b *planBook) configure(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc, cfg.RefreshEvery, cfg.RecheckAfter, cfg.CallbackTimeout = b.maxOf, time.Hour, time.Hour, rig.Patience
}

func limitOnEachUser(limit rediscaps.Limit) rediscaps.Limit {
	limit.Namespace, limit.Name, limit.Variables = "shop", "keys", []string{"user"}
	return limit
}

func acmeUser(i int) rediscaps.Request { return rig.Acme.With("user", strconv.Itoa(i)) }

// eachRefresher gives a test a limiter that serves, and one to refresh with: two
// processes on Redis, and then one local limiter as both.
func eachRefresher(t *testing.T, limits []rediscaps.Limit, test func(t *testing.T, book *planBook, serving, billing *rig.Process)) {
	t.Run("Redis", func(t *testing.T) {
		t.Parallel()
		s, book := rig.NewShop(t, limits...), &planBook{most: 5}
		test(t, book, s.Start(book.configure), s.Start(book.configure))
	})
	t.Run("local", func(t *testing.T) {
		t.Parallel()
		s, book := rig.ShopOn(&rig.Server{T: t}, limits...), &planBook{most: 5}
		cfg := rediscaps.CountConfig{Limits: limits, Counter: s.Count}
		book.configure(&cfg)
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
			eachRefresher(t, []rediscaps.Limit{limitOnEachUser(limit)}, func(t *testing.T, book *planBook, serving, billing *rig.Process) {
				const users = 15 // more than one batch
				for i := range users {
					serving.MustCreate(acmeUser(i), 1)
				}
				serving.MustReserve(acmeUser(0))
				held := serving.CounterOf(acmeUser(0), "keys")

				for _, most := range []int64{1, rediscaps.Unlimited, 0, 7} {
					book.change(most, nil)
					require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
					for i := range users {
						require.Equal(t, most, serving.CounterOf(acmeUser(i), "keys").Max, "user %d", i)
					}
					if most == 1 {
						after := serving.CounterOf(acmeUser(0), "keys")
						assert.Equal(t, []int64{held.Used, held.Reserved}, []int64{after.Used, after.Reserved}, "the usage is kept")
					}
				}
			})
		})
	}
}

func TestRefreshTenantEndsAnUnlimitedPlan(t *testing.T) {
	t.Parallel()
	eachRefresher(t, []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *planBook, serving, billing *rig.Process) {
		book.change(rediscaps.Unlimited, nil)
		serving.MustCreate(acmeUser(0), 4)

		book.change(3, nil)
		serving.MustCreate(acmeUser(0), 1) // The old plan is cached.
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		refusal := serving.MustRefuse(acmeUser(0))
		assert.Equal(t, []int64{5, 3}, []int64{refusal.Counter.Used, refusal.Counter.Max})
	})
}

func TestRefreshTenantFindsWritesThatWentAroundTheLimiter(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, limitOnEachUser(rediscaps.Limit{Max: 5}))
	p := s.Start()
	p.MustCreate(acmeUser(0), 1)
	s.Table.Insert(acmeUser(0).N(4))
	require.NoError(t, s.Start().RefreshTenant(t.Context(), "acme"))
	p.MustRefuse(acmeUser(0))
}

func TestRefreshTenantTouchesNoOtherTenantAndNoGlobalCounter(t *testing.T) {
	t.Parallel()
	names := []string{
		"a", "A", "ab", "*", "a*", "?", "[a]", "[^x]", `\`, `\a`, "a}", "}", "{a}", "a}:c", "a:b", "%61", "%", "a\x00", "a\n", "\xff", "é", " a",
	}
	limits := []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{}), {Namespace: "shop", Name: "system", Global: true}}
	eachRefresher(t, limits, func(t *testing.T, book *planBook, serving, billing *rig.Process) {
		book.change(100, nil)
		for _, name := range names {
			serving.MustCreate(rediscaps.For(name).With("user", name), 1)
		}
		for _, name := range names {
			book.change(100, nil)
			require.NoError(t, billing.RefreshTenant(t.Context(), name))
			own := rediscaps.Key{Namespace: "shop", Limit: "keys", Tenant: name}.With("user", name)
			assert.Equal(t, []rediscaps.Key{own}, book.askedFor(), "tenant %q", name)
		}

		book.change(100, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "nobody"))
		for _, name := range names {
			serving.MustCreate(rediscaps.For(name).With("user", name), 1)
		}
		assert.Empty(t, book.askedFor(), "nothing was left stale")
	})
}

func TestRefreshTenantLeavesOtherLimitersKeysAlone(t *testing.T) {
	t.Parallel()
	limit, book := limitOnEachUser(rediscaps.Limit{}), &planBook{most: 5}
	otherName, otherNamespace, otherKind := limit, limit, limit
	otherName.Name, otherNamespace.Namespace, otherKind.Window = "tokens", "shop2", time.Hour
	server := rig.NewServer(t)
	for _, other := range []rediscaps.Limit{otherName, otherNamespace, otherKind} {
		rig.ShopOn(server, other).Start(book.configure).MustCreate(acmeUser(0), 1)
	}
	startSizes(server, book.maxOf, limit).largest(acmeUser(0))
	startCache(server).through("ann", "Ann")

	before := server.Hashes()
	book.change(1, nil)
	require.NoError(t, rig.ShopOn(server, limit).Start(book.configure).RefreshTenant(t.Context(), "acme"))
	assert.Empty(t, book.askedFor())
	assert.Equal(t, before, server.Hashes())
}

func TestRefreshTenantOfASizeLimiter(t *testing.T) {
	t.Parallel()
	limit := limitOnEachUser(rediscaps.Limit{})
	test := func(t *testing.T, book *planBook, serving, billing *rediscaps.SizeLimiter) {
		other := rediscaps.For("acme2").With("user", "0")
		book.change(rediscaps.Unlimited, nil)
		for _, req := range []rediscaps.Request{acmeUser(0), acmeUser(1), other} {
			require.NoError(t, serving.Check(t.Context(), req, 100))
		}
		book.change(10, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		assert.ErrorIs(t, serving.Check(t.Context(), acmeUser(0), 11), rediscaps.ErrTooLarge)
		assert.ErrorIs(t, serving.Check(t.Context(), acmeUser(1), 11), rediscaps.ErrTooLarge)
		assert.NoError(t, serving.Check(t.Context(), other, 11))

		book.change(5, func(rediscaps.Key) error { return rig.ErrDatabase })
		assert.ErrorContains(t, billing.RefreshTenant(t.Context(), "acme"), "incomplete")
		book.change(5, nil)
		assert.ErrorIs(t, serving.Check(t.Context(), acmeUser(0), 6), rediscaps.ErrTooLarge)
	}
	t.Run("Redis", func(t *testing.T) {
		server, book := rig.NewServer(t), new(planBook)
		test(t, book, startSizes(server, book.maxOf, limit).SizeLimiter, startSizes(server, book.maxOf, limit).SizeLimiter)
	})
	t.Run("local", func(t *testing.T) {
		book := new(planBook)
		limiter, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}, MaxFunc: book.maxOf})
		require.NoError(t, err)
		test(t, book, limiter, limiter)
	})
}

// eachRefresherOfManyUsers starts a test with several batches of counters, each at 1 of 5.
func eachRefresherOfManyUsers(t *testing.T, test func(t *testing.T, book *planBook, serving, billing *rig.Process, users int)) {
	eachRefresher(t, []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *planBook, serving, billing *rig.Process) {
		const users = 40
		for i := range users {
			serving.MustCreate(acmeUser(i), 1)
		}
		test(t, book, serving, billing, users)
	})
}

func TestRefreshTenantCoversWhatVersion1Stored(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), shopWithVersion1(t)
	stores := newFormatStores(t, s, s.Dial())
	s.Table.Insert(rig.Acme.N(7))
	s.SetPlan("acme", 20)
	require.EqualValues(t, 3, stores.CounterOf(formatRequest, "projects").Used)
	require.NoError(t, stores.sizes.Check(ctx, rig.Acme, 21))

	require.NoError(t, stores.RefreshTenant(ctx, "acme"))
	require.NoError(t, stores.sizes.RefreshTenant(ctx, "acme"))
	capped := stores.CounterOf(formatRequest, "projects")
	assert.Equal(t, []int64{7, 3}, []int64{capped.Used, capped.Reserved})
	assert.EqualValues(t, 4, stores.CounterOf(formatRequest, "hourly").Used)
	assert.EqualValues(t, 1, stores.CounterOf(formatRequest, "all gpus").Used)
	require.ErrorIs(t, stores.sizes.Check(ctx, rig.Acme, 21), rediscaps.ErrTooLarge)

	// The key also had a result for another default.
	require.NoError(t, stores.sizes.SetLimits([]rediscaps.Limit{rig.CapNamed("upload", 2000)}))
	assert.ErrorIs(t, stores.sizes.Check(ctx, rig.Acme, 21), rediscaps.ErrTooLarge)
}

func TestRefreshTenantSparesAFailingDatabaseAndStillDropsTheOldPlan(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *rig.Process, users int) {
		book.change(1, func(rediscaps.Key) error { return rig.ErrDatabase })
		err := billing.RefreshTenant(t.Context(), "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, rig.ErrDatabase)
		assert.ErrorContains(t, err, "incomplete")
		assert.Less(t, len(book.askedFor()), users)

		for i := range users {
			require.ErrorIs(t, serving.Create(acmeUser(i)), rediscaps.ErrUnavailable, "user %d", i)
		}
		book.change(1, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.MustRefuse(acmeUser(i))
		}
	})
}

func TestRefreshTenantGoesOnPastAUserWhoHasLeft(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *rig.Process, users int) {
		book.change(1, func(key rediscaps.Key) error {
			if key.Value("user") == "0" {
				return rediscaps.ErrNotFound
			}
			return nil
		})
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"), "no repeat would give another answer")
		assert.ErrorIs(t, serving.Create(acmeUser(0)), rediscaps.ErrNotFound)
		for i := 1; i < users; i++ {
			serving.MustRefuse(acmeUser(i))
		}

		book.change(-1, nil)
		assert.ErrorIs(t, billing.RefreshTenant(t.Context(), "acme"), rediscaps.ErrConfig, "a mistake is no answer")
	})
}

func TestRefreshTenantStopsWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *rig.Process, users int) {
		slow := rig.NewGate(t)
		book.change(1, func(rediscaps.Key) error {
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
		assert.Less(t, len(book.askedFor()), users)

		slow.Open()
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.MustRefuse(acmeUser(i))
		}
	})
}

func TestRefreshTenantOutlastsAFirstRecountThatReadTheOldPlan(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, limitOnEachUser(rediscaps.Limit{})), &planBook{most: 5}
	serving, billing := s.Start(book.configure), s.Start(book.configure)
	counting := s.HoldCount()
	read := rig.Background(t, func() error {
		_, err := serving.Available(t.Context(), acmeUser(0))
		return err
	})
	counting.Await()

	book.change(0, nil)
	waiting := billing.HoldAfter("begin")
	refreshed := rig.Background(t, func() error { return billing.RefreshTenant(t.Context(), "acme") })
	waiting.Await()
	waiting.Open()
	counting.Open()
	require.NoError(t, read())
	require.NoError(t, refreshed())
	serving.MustRefuse(acmeUser(0))
}

func TestRefreshTenantEndsThisProcesssBlocksAndRefusals(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, limitOnEachUser(rediscaps.Limit{Window: time.Hour})), &planBook{most: 10_000}
	p := s.Start(book.configure, func(cfg *rediscaps.CountConfig) { cfg.Prefetch, cfg.Lease = time.Minute, time.Hour })
	p.MustCreate(acmeUser(0), 20)
	rig.Eventually(t, "a block is held", func() bool { return len(p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })

	book.change(20, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.MustRefuse(acmeUser(0))
	book.change(21, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.MustCreate(acmeUser(0), 1)
	require.NoError(t, p.Drain(t.Context()))
}

func TestRefreshTenantInAnOutageSaysThatItIsIncomplete(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, limitOnEachUser(rediscaps.Limit{})), &planBook{most: 5}
	serving := s.Start(book.configure)
	serving.MustCreate(acmeUser(0), 1)
	book.change(1, nil)

	before, midway := s.Start(book.configure), s.Start(book.configure)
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
	serving.MustRefuse(acmeUser(0))
}

// A cursor means nothing to the promoted replica, so the scan may miss counters.
// Those were counted on another server, and so are read again before their next use.
func TestRefreshTenantLeavesNoOldPlanAcrossASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := rig.StartSentinel(t)
	w := &rig.Wire{Client: client, Server: &rig.Server{T: t}, Sent: make(map[string][]any)}
	client.AddHook(w)
	addAcmeKeys(t, client) // The scan takes several pages.

	book := new(planBook)
	cfg := rediscaps.CountConfig{Limits: []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{Window: time.Hour})}, Timeout: rig.Patience}
	book.configure(&cfg)
	limiter, err := rediscaps.NewCountLimiter(client, cfg)
	require.NoError(t, err)
	everyUserHas := func(most int64) {
		for i := range 100 {
			counters, err := limiter.Counters(t.Context(), acmeUser(i))
			require.NoError(t, err)
			require.Equal(t, most, counters[0].Max, "user %d", i)
		}
	}
	for _, most := range []int64{5, 4} {
		book.change(most, nil)
		require.NoError(t, limiter.RefreshTenant(t.Context(), "acme"))
		everyUserHas(most)
	}
	rig.Eventually(t, "the replica has every counter", func() bool { return d.Replica.Do("DBSIZE").Val() == d.Primary.Do("DBSIZE").Val() })

	book.change(1, nil)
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
