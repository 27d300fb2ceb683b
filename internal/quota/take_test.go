package quota_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestARequestIsChargedToAllItsLimitsOrToNone(t *testing.T) {
	t.Parallel()
	narrow, wide := rig.CapNamed("narrow", 3), rig.CapNamed("wide", 10)
	for _, limits := range [][]rediscaps.Limit{{narrow, wide, rig.Hourly(10)}, {rig.Hourly(10), wide, narrow}} {
		s := rig.NewShop(t, limits...)
		p := s.Start()
		p.MustCreate(rig.Acme, 3)
		for range 2 {
			assert.Equal(t, "narrow", p.RefusedBy(rig.Acme))
		}
		assert.Equal(t, rig.ByLimit{"narrow": 3, "wide": 3, "hourly": 3}, p.Taken(rig.Acme))
		assert.Zero(t, p.MustAvailable(rig.Acme))
		assert.Zero(t, rig.ReservationsIn(s))
	}
}

func TestATenantsLimitsAreDecidedInOneScriptCall(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(9), rig.SplitBy(rig.CapNamed("own", 9), "user"), rig.Hourly(9)).Start()
	ann := rig.Acme.With("user", "ann")
	p.MustCreate(ann, 1)
	assert.Equal(t, [][]string{{"reserve"}, {"settle"}}, p.During(func() { p.MustCreate(ann, 1) }))
}

func TestRacingCallersKeepEveryLimit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(20), rig.SplitBy(rig.CapNamed("own", 6), "user"), rig.Hourly(100))
	processes := []*rig.Process{s.Start(), s.Start(rig.Unobserved), s.Start()}
	user := func(i int) rediscaps.Request { return rig.Acme.With("user", fmt.Sprint(i%4)) }
	errs := rig.Together(120, func(i int) error { return processes[i%3].Create(user(i)) })

	assert.Equal(t, 20, rig.Granted(t, errs))
	assert.Equal(t, rig.ByLimit{"projects": 20, "hourly": 20}, processes[0].Taken(rig.Acme))
	for i := range 4 {
		assert.LessOrEqual(t, processes[0].Taken(user(i))["own"], int64(6))
	}
}

func TestARefusalThatWaitingWillNotFixComesFirst(t *testing.T) {
	t.Parallel()
	daily := rediscaps.Limit{Namespace: "shop", Name: "daily", Max: 1, Window: 24 * time.Hour}
	for name, c := range map[string]struct {
		limits []rediscaps.Limit // the first is the one to report
		waits  bool
	}{
		"a cap before a window":        {limits: []rediscaps.Limit{rig.Projects(1), rig.Hourly(1)}},
		"a global cap before a window": {limits: []rediscaps.Limit{rig.AsGlobal(rig.Projects(1)), rig.Hourly(1)}},
		"a cap before a global window": {limits: []rediscaps.Limit{rig.Projects(1), rig.AsGlobal(rig.Hourly(1))}},
		"the longer wait":              {limits: []rediscaps.Limit{daily, rig.Hourly(1)}, waits: true},
		"the longer wait, if global":   {limits: []rediscaps.Limit{rig.AsGlobal(daily), rig.Hourly(1)}, waits: true},
	} {
		t.Run(name, func(t *testing.T) {
			want := c.limits[0].Name
			for range 2 {
				p := rig.NewShop(t, c.limits...).Start()
				p.MustCreate(rig.Acme, 1)
				refusal := p.MustRefuse(rig.Acme)
				assert.Equal(t, want, refusal.Counter.Key.Limit)
				assert.Equal(t, c.waits, refusal.RetryAfter > 0)
				slices.Reverse(c.limits)
			}
		})
	}
}

func TestAFullWindowHidesACapThatHasYetToBeCounted(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(1), rig.SplitBy(rig.CapNamed("own", 1), "user"))
	p := s.Start()
	p.MustCreate(rig.Acme.With("user", "ann"), 1)
	s.Table.Insert(rig.Acme.With("user", "bob"))
	assert.Equal(t, "own", p.RefusedBy(rig.Acme.With("user", "ann")))
	assert.Equal(t, "hourly", p.RefusedBy(rig.Acme.With("user", "bob")))

	s.Advance(rig.Hourly(0).Window)
	assert.Equal(t, "own", p.RefusedBy(rig.Acme.With("user", "bob")))
}

func TestAnAmountAboveMaxIsRefusedOnAFreshCounter(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(3), rig.Hourly(3), rig.AsGlobal(rig.Projects(3))} {
		p := rig.NewShop(t, limit).Start()
		refusal := p.MustRefuse(rig.Acme.N(4))
		assert.EqualValues(t, 4, refusal.Requested)
		assert.Zero(t, refusal.RetryAfter, "it can never fit")
		p.MustCreate(rig.Acme.N(3), 1)
	}
}

func TestOneOfARequestsCountersCanBeLostAlone(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.CapNamed("lost", 1), rig.CapNamed("safe", 5))
	p := s.Start()
	r := p.MustReserve(rig.Acme)
	require.NoError(t, s.Admin.Del(t.Context(), s.Keys()[0]).Err())
	p.MustCreate(rig.Acme, 1)

	s.Table.Insert(rig.Acme)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorContains(t, err, `"lost"`)
	assert.Equal(t, rig.ByLimit{"lost": 2, "safe": 2}, p.Taken(rig.Acme))
}

func TestCountersComeInTheOrderOfTheLimits(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.AsGlobal(rig.CapNamed("z", 9)), rig.Hourly(4), rig.AsShadow(rig.CapNamed("a", 1))).Start()
	counters, err := p.Counters(t.Context(), rig.Acme)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Counter{
		{Key: rig.ShopKey("z", ""), Max: 9},
		{Key: rig.ShopKey("hourly", "acme"), Max: 4, Window: time.Hour},
		{Key: rig.ShopKey("a", "acme"), Max: 1},
	}, counters)
	assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
}

func TestTheMostLimitsApplyTogether(t *testing.T) {
	t.Parallel()
	var limits []rediscaps.Limit
	for i := range rediscaps.MaxLimits {
		limits = append(limits, rig.CapNamed(fmt.Sprint("limit-", i), int64(rediscaps.MaxLimits-i)))
	}
	s := rig.NewShop(t, limits...)
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, limits[len(limits)-1].Name, p.RefusedBy(rig.Acme))
	assert.Zero(t, rig.ReservationsIn(s))
}

// A request that one limit is sure to refuse costs the database and Redis nothing for its other limits.

func TestARefusalByAFullLimitCountsNoNewCounter(t *testing.T) {
	t.Parallel()
	perUser := rig.SplitBy(rig.CapNamed("own", 5), "user")
	userWindow := rig.SplitBy(rig.Hourly(5), "user")
	userWindow.Name = "own"
	fulls := map[string]rediscaps.Limit{
		"window": rig.Hourly(1), "cap": rig.Projects(1), "global window": rig.AsGlobal(rig.Hourly(1)), "global cap": rig.AsGlobal(rig.Projects(1)),
	}
	others := map[string]rediscaps.Limit{
		"cap": perUser, "global cap": rig.AsGlobal(perUser), "shadow": rig.AsShadow(perUser), "window": userWindow,
	}
	for fullName, full := range fulls {
		for otherName, other := range others {
			for _, plans := range []bool{false, true} {
				t.Run(fmt.Sprintf("a full %s, a %s for each user, MaxFunc %t", fullName, otherName, plans), func(t *testing.T) {
					s := rig.NewShop(t, other, full)
					p := s.Start()
					if plans {
						p = s.Start(s.WithPlans)
					}
					p.MustCreate(rig.Acme.With("user", "first"), 1)
					calls, keys := s.Table.Calls(), len(s.Keys())
					s.Advance(rig.RecheckAfter) // The full counter is read again before it refuses.

					for _, err := range rig.Together(12, func(i int) error { return p.Create(rig.Acme.With("user", fmt.Sprint(i))) }) {
						var refusal *rediscaps.LimitError
						require.ErrorAs(t, err, &refusal)
						require.Equal(t, full.Name, refusal.Counter.Key.Limit)
					}
					assert.LessOrEqual(t, s.Table.Calls()-calls, 3, "calls of Counter")
					assert.LessOrEqual(t, len(s.Keys())-keys, 3, "new keys")
				})
			}
		}
	}
}

func TestAFullGlobalCapCountsNoNewTenant(t *testing.T) {
	t.Parallel()
	for _, flushed := range []bool{false, true} {
		s := rig.NewShop(t, rig.Projects(5), rig.AsGlobal(rig.CapNamed("all", 1)))
		p := s.Start()
		p.MustCreate(rig.Acme, 1)
		if flushed {
			s.Flush()
		}
		calls := s.Table.Calls()
		assert.Zero(t, rig.Granted(t, rig.Together(100, func(i int) error { return p.Create(rediscaps.For(fmt.Sprint(i))) })))
		assert.LessOrEqual(t, s.Table.Calls()-calls, 3)
		assert.LessOrEqual(t, len(s.Keys()), 3)
	}
}

func TestANewCounterIsCountedOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.Projects(2), rig.AsGlobal(rig.Projects(2))} {
		s := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 1), "user"), full)
		ann, bob, cy := rig.Acme.With("user", "ann"), rig.Acme.With("user", "bob"), rig.Acme.With("user", "cy")
		s.Table.Insert(bob)
		p := s.Start()
		p.MustCreate(ann, 1)
		assert.Equal(t, "projects", p.RefusedBy(bob))

		p.MustDelete(ann)
		assert.Equal(t, "own", p.RefusedBy(bob))
		p.MustCreate(cy, 1)
	}
}

func TestAFullLimitRefusesWhileCounterFails(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.Hourly(1), rig.AsGlobal(rig.Hourly(1)), rig.AsGlobal(rig.Projects(1))} {
		s := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 5), "user"), full)
		p := s.Start()
		p.MustCreate(rig.Acme.With("user", "ann"), 1)
		s.Table.SetError(rig.ErrDatabase)
		assert.Equal(t, full.Name, p.RefusedBy(rig.Acme.With("user", "bob")))
	}
}

func TestAFullShadowHidesNoCounter(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.AsShadow(rig.Hourly(1)), rig.AsShadow(rig.AsGlobal(rig.Projects(1)))} {
		p := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 1), "user"), full).Start()
		p.MustCreate(rig.Acme.With("user", "ann"), 1)
		p.MustCreate(rig.Acme.With("user", "bob"), 1)
		assert.Equal(t, "own", p.RefusedBy(rig.Acme.With("user", "bob")))
	}
}
