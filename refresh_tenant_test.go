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
	cfg.MaxFunc, cfg.RefreshEvery, cfg.RecheckAfter, cfg.CallbackTimeout = b.maxOf, time.Hour, time.Hour, patience
}

func limitOnEachUser(limit rediscaps.Limit) rediscaps.Limit {
	limit.Namespace, limit.Name, limit.Variables = "shop", "keys", []string{"user"}
	return limit
}

func acmeUser(i int) rediscaps.Request { return acme.With("user", strconv.Itoa(i)) }

// eachRefresher gives a test a limiter that serves, and one to refresh with: two
// processes on Redis, and then one local limiter as both.
func eachRefresher(t *testing.T, limits []rediscaps.Limit, test func(t *testing.T, book *planBook, serving, billing *process)) {
	t.Run("Redis", func(t *testing.T) {
		t.Parallel()
		s, book := newShop(t, limits...), &planBook{most: 5}
		test(t, book, s.start(book.configure), s.start(book.configure))
	})
	t.Run("local", func(t *testing.T) {
		t.Parallel()
		s, book := shopOn(&server{t: t}, limits...), &planBook{most: 5}
		cfg := rediscaps.CountConfig{Limits: limits, Counter: s.count}
		book.configure(&cfg)
		limiter, err := rediscaps.NewLocalCountLimiter(cfg)
		require.NoError(t, err)
		p := &process{CountLimiter: limiter, shop: s}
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
			eachRefresher(t, []rediscaps.Limit{limitOnEachUser(limit)}, func(t *testing.T, book *planBook, serving, billing *process) {
				const users = 15 // more than one batch
				for i := range users {
					serving.mustCreate(acmeUser(i), 1)
				}
				serving.mustReserve(acmeUser(0))
				held := serving.counter(acmeUser(0), "keys")

				for _, most := range []int64{1, rediscaps.Unlimited, 0, 7} {
					book.change(most, nil)
					require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
					for i := range users {
						require.Equal(t, most, serving.counter(acmeUser(i), "keys").Max, "user %d", i)
					}
					if most == 1 {
						after := serving.counter(acmeUser(0), "keys")
						assert.Equal(t, []int64{held.Used, held.Reserved}, []int64{after.Used, after.Reserved}, "the usage is kept")
					}
				}
			})
		})
	}
}

func TestRefreshTenantEndsAnUnlimitedPlan(t *testing.T) {
	t.Parallel()
	eachRefresher(t, []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *planBook, serving, billing *process) {
		book.change(rediscaps.Unlimited, nil)
		serving.mustCreate(acmeUser(0), 4)

		book.change(3, nil)
		serving.mustCreate(acmeUser(0), 1) // The old plan is cached.
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		refusal := serving.mustRefuse(acmeUser(0))
		assert.Equal(t, []int64{5, 3}, []int64{refusal.Counter.Used, refusal.Counter.Max})
	})
}

func TestRefreshTenantFindsWritesThatWentAroundTheLimiter(t *testing.T) {
	t.Parallel()
	s := newShop(t, limitOnEachUser(rediscaps.Limit{Max: 5}))
	p := s.start()
	p.mustCreate(acmeUser(0), 1)
	s.table.Insert(acmeUser(0).N(4))
	require.NoError(t, s.start().RefreshTenant(t.Context(), "acme"))
	p.mustRefuse(acmeUser(0))
}

func TestRefreshTenantTouchesNoOtherTenantAndNoGlobalCounter(t *testing.T) {
	t.Parallel()
	names := []string{
		"a", "A", "ab", "*", "a*", "?", "[a]", "[^x]", `\`, `\a`, "a}", "}", "{a}", "a}:c", "a:b", "%61", "%", "a\x00", "a\n", "\xff", "é", " a",
	}
	limits := []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{}), {Namespace: "shop", Name: "system", Global: true}}
	eachRefresher(t, limits, func(t *testing.T, book *planBook, serving, billing *process) {
		book.change(100, nil)
		for _, name := range names {
			serving.mustCreate(rediscaps.For(name).With("user", name), 1)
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
			serving.mustCreate(rediscaps.For(name).With("user", name), 1)
		}
		assert.Empty(t, book.askedFor(), "nothing was left stale")
	})
}

func TestRefreshTenantLeavesOtherLimitersKeysAlone(t *testing.T) {
	t.Parallel()
	limit, book := limitOnEachUser(rediscaps.Limit{}), &planBook{most: 5}
	otherName, otherNamespace, otherKind := limit, limit, limit
	otherName.Name, otherNamespace.Namespace, otherKind.Window = "tokens", "shop2", time.Hour
	server := newServer(t)
	for _, other := range []rediscaps.Limit{otherName, otherNamespace, otherKind} {
		shopOn(server, other).start(book.configure).mustCreate(acmeUser(0), 1)
	}
	startSizes(server, book.maxOf, limit).largest(acmeUser(0))
	startCache(server).through("ann", "Ann")

	before := server.hashes()
	book.change(1, nil)
	require.NoError(t, shopOn(server, limit).start(book.configure).RefreshTenant(t.Context(), "acme"))
	assert.Empty(t, book.askedFor())
	assert.Equal(t, before, server.hashes())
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

		book.change(5, func(rediscaps.Key) error { return errDatabase })
		assert.ErrorContains(t, billing.RefreshTenant(t.Context(), "acme"), "incomplete")
		book.change(5, nil)
		assert.ErrorIs(t, serving.Check(t.Context(), acmeUser(0), 6), rediscaps.ErrTooLarge)
	}
	t.Run("Redis", func(t *testing.T) {
		server, book := newServer(t), new(planBook)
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
func eachRefresherOfManyUsers(t *testing.T, test func(t *testing.T, book *planBook, serving, billing *process, users int)) {
	eachRefresher(t, []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{})}, func(t *testing.T, book *planBook, serving, billing *process) {
		const users = 40
		for i := range users {
			serving.mustCreate(acmeUser(i), 1)
		}
		test(t, book, serving, billing, users)
	})
}

func TestRefreshTenantCoversWhatVersion1Stored(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), shopWithVersion1(t)
	stores := newFormatStores(t, s, s.dial())
	s.table.Insert(acme.N(7))
	s.setPlan("acme", 20)
	require.EqualValues(t, 3, stores.counter(formatRequest, "projects").Used)
	require.NoError(t, stores.sizes.Check(ctx, acme, 21))

	require.NoError(t, stores.RefreshTenant(ctx, "acme"))
	require.NoError(t, stores.sizes.RefreshTenant(ctx, "acme"))
	capped := stores.counter(formatRequest, "projects")
	assert.Equal(t, []int64{7, 3}, []int64{capped.Used, capped.Reserved})
	assert.EqualValues(t, 4, stores.counter(formatRequest, "hourly").Used)
	assert.EqualValues(t, 1, stores.counter(formatRequest, "all gpus").Used)
	require.ErrorIs(t, stores.sizes.Check(ctx, acme, 21), rediscaps.ErrTooLarge)

	// The key also had a result for another default.
	require.NoError(t, stores.sizes.SetLimits([]rediscaps.Limit{capNamed("upload", 2000)}))
	assert.ErrorIs(t, stores.sizes.Check(ctx, acme, 21), rediscaps.ErrTooLarge)
}

func TestRefreshTenantSparesAFailingDatabaseAndStillDropsTheOldPlan(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *process, users int) {
		book.change(1, func(rediscaps.Key) error { return errDatabase })
		err := billing.RefreshTenant(t.Context(), "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, errDatabase)
		assert.ErrorContains(t, err, "incomplete")
		assert.Less(t, len(book.askedFor()), users)

		for i := range users {
			require.ErrorIs(t, serving.create(acmeUser(i)), rediscaps.ErrUnavailable, "user %d", i)
		}
		book.change(1, nil)
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.mustRefuse(acmeUser(i))
		}
	})
}

func TestRefreshTenantGoesOnPastAUserWhoHasLeft(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *process, users int) {
		book.change(1, func(key rediscaps.Key) error {
			if key.Value("user") == "0" {
				return rediscaps.ErrNotFound
			}
			return nil
		})
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"), "no repeat would give another answer")
		assert.ErrorIs(t, serving.create(acmeUser(0)), rediscaps.ErrNotFound)
		for i := 1; i < users; i++ {
			serving.mustRefuse(acmeUser(i))
		}

		book.change(-1, nil)
		assert.ErrorIs(t, billing.RefreshTenant(t.Context(), "acme"), rediscaps.ErrConfig, "a mistake is no answer")
	})
}

func TestRefreshTenantStopsWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	eachRefresherOfManyUsers(t, func(t *testing.T, book *planBook, serving, billing *process, users int) {
		slow := newGate(t)
		book.change(1, func(rediscaps.Key) error {
			slow.pass()
			return nil
		})
		ctx, cancel := context.WithCancel(t.Context())
		refreshed := background(t, func() error { return billing.RefreshTenant(ctx, "acme") })
		slow.await()
		cancel()
		for _, err := range []error{refreshed(), billing.RefreshTenant(ctx, "acme")} {
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorContains(t, err, "incomplete")
		}
		assert.Less(t, len(book.askedFor()), users)

		slow.open()
		require.NoError(t, billing.RefreshTenant(t.Context(), "acme"))
		for i := range users {
			serving.mustRefuse(acmeUser(i))
		}
	})
}

func TestRefreshTenantOutlastsAFirstRecountThatReadTheOldPlan(t *testing.T) {
	t.Parallel()
	s, book := newShop(t, limitOnEachUser(rediscaps.Limit{})), &planBook{most: 5}
	serving, billing := s.start(book.configure), s.start(book.configure)
	counting := s.holdCount()
	read := background(t, func() error {
		_, err := serving.Available(t.Context(), acmeUser(0))
		return err
	})
	counting.await()

	book.change(0, nil)
	waiting := billing.holdAfter("begin")
	refreshed := background(t, func() error { return billing.RefreshTenant(t.Context(), "acme") })
	waiting.await()
	waiting.open()
	counting.open()
	require.NoError(t, read())
	require.NoError(t, refreshed())
	serving.mustRefuse(acmeUser(0))
}

func TestRefreshTenantEndsThisProcesssBlocksAndRefusals(t *testing.T) {
	t.Parallel()
	s, book := newShop(t, limitOnEachUser(rediscaps.Limit{Window: time.Hour})), &planBook{most: 10_000}
	p := s.start(book.configure, func(cfg *rediscaps.CountConfig) { cfg.Prefetch, cfg.Lease = time.Minute, time.Hour })
	p.mustCreate(acmeUser(0), 20)
	eventually(t, "a block is held", func() bool { return len(p.events.of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })

	book.change(20, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.mustRefuse(acmeUser(0))
	book.change(21, nil)
	require.NoError(t, p.RefreshTenant(t.Context(), "acme"))
	p.mustCreate(acmeUser(0), 1)
	require.NoError(t, p.Drain(t.Context()))
}

func TestRefreshTenantInAnOutageSaysThatItIsIncomplete(t *testing.T) {
	t.Parallel()
	s, book := newShop(t, limitOnEachUser(rediscaps.Limit{})), &planBook{most: 5}
	serving := s.start(book.configure)
	serving.mustCreate(acmeUser(0), 1)
	book.change(1, nil)

	before, midway := s.start(book.configure), s.start(book.configure)
	before.setDown(true)
	midway.once("begin", func(func() error) error {
		midway.setDown(true)
		return errSwitchedOff
	})
	for _, billing := range []*process{before, midway} {
		err := billing.RefreshTenant(t.Context(), "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorContains(t, err, "incomplete")
		assert.Len(t, billing.events.of(rediscaps.OpRefresh, rediscaps.OutcomeFailed), 1)
	}

	before.setDown(false)
	require.NoError(t, before.RefreshTenant(t.Context(), "acme"))
	serving.mustRefuse(acmeUser(0))
}

// A cursor means nothing to the promoted replica, so the scan may miss counters.
// Those were counted on another server, and so are read again before their next use.
func TestRefreshTenantLeavesNoOldPlanAcrossASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := startSentinel(t)
	w := &wire{client: client, server: &server{t: t}, sent: make(map[string][]any)}
	client.AddHook(w)
	addAcmeKeys(t, client) // The scan takes several pages.

	book := new(planBook)
	cfg := rediscaps.CountConfig{Limits: []rediscaps.Limit{limitOnEachUser(rediscaps.Limit{Window: time.Hour})}, Timeout: patience}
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
	eventually(t, "the replica has every counter", func() bool { return d.Replica.Do("DBSIZE").Val() == d.Primary.Do("DBSIZE").Val() })

	book.change(1, nil)
	begun := w.holdAfter("scan")
	refreshed := background(t, func() error { return limiter.RefreshTenant(t.Context(), "acme") })
	begun.await()
	d.Primary.Kill()
	require.Eventually(t, func() bool { return client.Del(t.Context(), "a write").Err() == nil }, 3*patience, 50*time.Millisecond)
	begun.open()
	require.NoError(t, refreshed())
	everyUserHas(1)
}

func TestRefreshTenantRefusesABadTenantWithoutAskingRedis(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(1)).start()
	assert.Empty(t, p.during(func() {
		// The empty tenant would otherwise mean all of them.
		for _, tenant := range []string{"", string(make([]byte, rediscaps.MaxIDLength+1))} {
			assert.ErrorIs(t, p.RefreshTenant(t.Context(), tenant), rediscaps.ErrInvalid)
		}
	}))
}
