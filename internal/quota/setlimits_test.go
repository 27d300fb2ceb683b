package quota_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestSetLimitsKeepsTheCountersOfANewMax(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]func(int64) rediscaps.Limit{"a cap": rig.Projects, "a window": rig.Hourly} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, limit(2))
			for tenant, p := range map[string]*rig.Process{"fixed": s.Start(), "planned": s.Start(s.WithPlans)} {
				req := rediscaps.For(tenant)
				p.MustCreate(req, 2)
				p.MustSetLimits(limit(3))
				p.MustCreate(req, 1)
				p.MustSetLimits(limit(rediscaps.Unlimited))
				p.MustCreate(req, 1)
				p.MustSetLimits(limit(1))
				c := p.MustRefuse(req).Counter
				assert.Equal(t, []int64{1, 4}, []int64{c.Max, c.Used})
			}
			assert.Len(t, s.Keys(), 2)
		})
	}
}

func TestATenantOverALoweredLimitStillReportsAndReleases(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5)).Start()
	p.MustCreate(rig.Acme, 4)
	p.MustSetLimits(rig.Projects(2))
	for used := int64(4); used >= 2; used-- {
		assert.Equal(t, rediscaps.Counter{Key: rig.ShopKey("projects", "acme"), Max: 2, Used: used}, p.CounterOf(rig.Acme, "projects"))
		assert.Zero(t, p.MustAvailable(rig.Acme))
		p.MustRefuse(rig.Acme)
		p.MustDelete(rig.Acme)
	}
	p.MustCreate(rig.Acme, 1)
}

func TestANewMeaningNeverReadsTheOldNumber(t *testing.T) {
	t.Parallel()
	base := rig.OnlyIf(rig.SplitBy(rig.Hourly(5), "user"), rediscaps.OneOf("kind", "gpu", "tpu"))
	daily, unwindowed := base, base
	daily.Window, unwindowed.Window = 24*time.Hour, 0
	req := rig.Acme.With("user", "ann").With("team", "ann").With("kind", "gpu")
	for name, changed := range map[string]rediscaps.Limit{
		"another window":   daily,
		"no window":        unwindowed,
		"another variable": rig.SplitBy(base, "team"),
		"no variable":      rig.SplitBy(base),
		"other values":     rig.OnlyIf(base, rediscaps.OneOf("kind", "gpu")),
		"another operator": rig.OnlyIf(base, rediscaps.Has("kind")),
		"global":           rig.AsGlobal(base),
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, base)
			old, next := s.Start(), s.Start()
			require.NoError(t, next.MustReserve(req.N(4)).Cancel(t.Context()))
			next.MustSetLimits(changed)
			assert.Equal(t, rig.ByLimit{"hourly": 0}, next.Taken(req))

			next.MustCreate(req, 2)
			old.MustCreate(req, 1)
			assert.Equal(t, rig.ByLimit{"hourly": 2}, next.Taken(req))
			assert.Equal(t, rig.ByLimit{"hourly": 5}, old.Taken(req))
		})
	}
}

func TestReorderingADefinitionKeepsItsCounters(t *testing.T) {
	t.Parallel()
	has := rediscaps.Has("user")
	p := rig.NewShop(t, rig.OnlyIf(rig.SplitBy(rig.Hourly(1), "user", "kind"), has, rediscaps.OneOf("kind", "gpu", "tpu"))).Start()
	req := rig.Acme.With("user", "ann").With("kind", "gpu")
	p.MustCreate(req, 1)
	p.MustSetLimits(rig.Projects(9), rig.AsFailOpen(rig.OnlyIf(rig.SplitBy(rig.Hourly(1), "kind", "user"), rediscaps.OneOf("kind", "tpu", "gpu", "tpu"), has)))
	assert.Equal(t, "hourly", p.RefusedBy(req))
}

func TestALimitThatComesBackCountsWhatItMissed(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]rediscaps.Limit{
		"removed":         rig.Hourly(9),
		"another meaning": rig.OnlyIf(rig.Projects(9), rediscaps.Has("gpu")),
		"global":          rig.AsGlobal(rig.Projects(9)),
	} {
		t.Run(name, func(t *testing.T) {
			p := rig.NewShop(t, rig.Projects(3)).Start()
			p.MustCreate(rig.Acme, 1)
			p.MustSetLimits(meanwhile)
			p.MustCreate(rig.Acme, 2)
			p.MustSetLimits(rig.Projects(3))
			p.MustSetLimits(rig.Projects(3), rig.Hourly(9)) // Which must not forget that it is new.
			assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Used)
		})
	}
}

func TestARecountFromBeforeALimitCameBackIsNotTrusted(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p, counting := s.Start(), s.HoldCount()
	wait := rig.Background(t, func() error { return p.Refresh(t.Context(), rig.Acme) })
	counting.Await()
	p.MustSetLimits(rig.Hourly(9))
	p.MustCreate(rig.Acme, 2)
	p.MustSetLimits(rig.Projects(2))
	counting.Open()
	require.NoError(t, wait())
	p.MustRefuse(rig.Acme)
}

func TestOldAndNewProcessesShareTheCounterOfANewMax(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2), rig.Hourly(9))
	old, next := s.Start(), s.Start()
	next.MustSetLimits(rig.Projects(4), rig.Hourly(8))
	next.MustCreate(rig.Acme, 1)
	old.MustCreate(rig.Acme, 1)
	assert.EqualValues(t, 2, old.MustRefuse(rig.Acme).Counter.Max)
	next.MustCreate(rig.Acme, 2)
	next.MustRefuse(rig.Acme)
	assert.Equal(t, rig.ByLimit{"projects": 4, "hourly": 4}, old.Taken(rig.Acme))
}

func TestANewLimitLearnsOfOldProcessesCreatesByRecounts(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(9))
	old, next := s.Start(), s.Start()
	next.MustSetLimits(rig.Hourly(9), rig.Projects(3))
	next.MustCreate(rig.Acme, 1)
	old.MustCreate(rig.Acme, 2)
	s.Advance(rig.RefreshEvery)
	assert.Equal(t, "projects", next.RefusedBy(rig.Acme))
}

func TestAReservationEndsUnderTheLimitsThatGrantedIt(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2), rig.CapNamed("bytes", 100))
	p, old := s.Start(), s.Start()
	r := p.MustReserve(rig.FileOf(50))
	p.MustSetLimits(rig.Hourly(1))
	require.NoError(t, r.Extend(t.Context()))
	s.Table.Insert(rig.FileOf(20))
	require.NoError(t, r.CommitFor(t.Context(), rig.ByLimit{"bytes": 20}))
	assert.Zero(t, rig.ReservationsIn(s))
	assert.Equal(t, rig.ByLimit{"projects": 1, "bytes": 20}, old.Taken(rig.Acme))
}

func TestSetLimitsIsAtomic(t *testing.T) {
	t.Parallel()
	// Each set refuses, and a mixture of the two might not.
	sets := [][]rediscaps.Limit{{rig.Projects(0), rig.Hourly(999)}, {rig.Projects(999), rig.Hourly(0)}}
	p := rig.NewShop(t, sets[0]...).Start()
	errs := rig.Together(200, func(i int) error {
		assert.NoError(t, p.SetLimits(sets[i%2]))
		assert.Contains(t, sets, p.Limits())
		return p.Create(rig.Acme)
	})
	assert.Zero(t, rig.Granted(t, errs))
}

func TestAnInvalidSetIsRefusedWhole(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Hourly(1)).Start(rig.WithCounter(nil))
	for cause, limits := range map[string][]rediscaps.Limit{
		"Limits is empty": nil,
		"Limits[1].Max":   {rig.Hourly(5), rig.Projects(-1)},
		"Counter is nil":  {rig.Hourly(5), rig.Projects(1)},
	} {
		err := p.SetLimits(limits)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, cause)
		assert.Equal(t, []rediscaps.Limit{rig.Hourly(1)}, p.Limits())
	}
}

func TestALimiterSharesNoMemoryWithItsCaller(t *testing.T) {
	t.Parallel()
	fresh := func() []rediscaps.Limit {
		return []rediscaps.Limit{rig.OnlyIf(rig.SplitBy(rig.Projects(1), "user"), rediscaps.Has("user"))}
	}
	given := fresh()
	p := rig.NewShop(t, given...).Start()
	for _, limits := range [][]rediscaps.Limit{given, p.Limits()} {
		limits[0].Max, limits[0].Variables[0], limits[0].Conditions[0] = 9, "team", rediscaps.Has("team")
	}
	assert.Equal(t, fresh(), p.Limits())
}
