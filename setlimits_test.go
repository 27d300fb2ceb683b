package rediscaps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestSetLimitsKeepsTheCountersOfANewMax(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]func(int64) rediscaps.Limit{"a cap": projects, "a window": hourly} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, limit(2))
			for tenant, p := range map[string]*process{"fixed": s.start(), "planned": s.start(s.withPlans)} {
				req := rediscaps.For(tenant)
				p.mustCreate(req, 2)
				p.mustSetLimits(limit(3))
				p.mustCreate(req, 1)
				p.mustSetLimits(limit(rediscaps.Unlimited))
				p.mustCreate(req, 1)
				p.mustSetLimits(limit(1))
				c := p.mustRefuse(req).Counter
				assert.Equal(t, []int64{1, 4}, []int64{c.Max, c.Used})
			}
			assert.Len(t, s.keys(), 2)
		})
	}
}

func TestATenantOverALoweredLimitStillReportsAndReleases(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(5)).start()
	p.mustCreate(acme, 4)
	p.mustSetLimits(projects(2))
	for used := int64(4); used >= 2; used-- {
		assert.Equal(t, rediscaps.Counter{Key: shopKey("projects", "acme"), Max: 2, Used: used}, p.counter(acme, "projects"))
		assert.Zero(t, p.available(acme))
		p.mustRefuse(acme)
		p.mustDelete(acme)
	}
	p.mustCreate(acme, 1)
}

func TestANewMeaningNeverReadsTheOldNumber(t *testing.T) {
	t.Parallel()
	base := onlyIf(splitBy(hourly(5), "user"), rediscaps.OneOf("kind", "gpu", "tpu"))
	daily, unwindowed := base, base
	daily.Window, unwindowed.Window = 24*time.Hour, 0
	req := acme.With("user", "ann").With("team", "ann").With("kind", "gpu")
	for name, changed := range map[string]rediscaps.Limit{
		"another window":   daily,
		"no window":        unwindowed,
		"another variable": splitBy(base, "team"),
		"no variable":      splitBy(base),
		"other values":     onlyIf(base, rediscaps.OneOf("kind", "gpu")),
		"another operator": onlyIf(base, rediscaps.Has("kind")),
		"global":           asGlobal(base),
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, base)
			old, next := s.start(), s.start()
			require.NoError(t, next.mustReserve(req.N(4)).Cancel(t.Context()))
			next.mustSetLimits(changed)
			assert.Equal(t, byLimit{"hourly": 0}, next.taken(req))

			next.mustCreate(req, 2)
			old.mustCreate(req, 1)
			assert.Equal(t, byLimit{"hourly": 2}, next.taken(req))
			assert.Equal(t, byLimit{"hourly": 5}, old.taken(req))
		})
	}
}

func TestReorderingADefinitionKeepsItsCounters(t *testing.T) {
	t.Parallel()
	has := rediscaps.Has("user")
	p := newShop(t, onlyIf(splitBy(hourly(1), "user", "kind"), has, rediscaps.OneOf("kind", "gpu", "tpu"))).start()
	req := acme.With("user", "ann").With("kind", "gpu")
	p.mustCreate(req, 1)
	p.mustSetLimits(projects(9), asFailOpen(onlyIf(splitBy(hourly(1), "kind", "user"), rediscaps.OneOf("kind", "tpu", "gpu", "tpu"), has)))
	assert.Equal(t, "hourly", p.refusedBy(req))
}

func TestALimitThatComesBackCountsWhatItMissed(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]rediscaps.Limit{
		"removed":         hourly(9),
		"another meaning": onlyIf(projects(9), rediscaps.Has("gpu")),
		"global":          asGlobal(projects(9)),
	} {
		t.Run(name, func(t *testing.T) {
			p := newShop(t, projects(3)).start()
			p.mustCreate(acme, 1)
			p.mustSetLimits(meanwhile)
			p.mustCreate(acme, 2)
			p.mustSetLimits(projects(3))
			p.mustSetLimits(projects(3), hourly(9)) // Which must not forget that it is new.
			assert.EqualValues(t, 3, p.mustRefuse(acme).Counter.Used)
		})
	}
}

func TestARecountFromBeforeALimitCameBackIsNotTrusted(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p, counting := s.start(), s.holdCount()
	wait := background(t, func() error { return p.Refresh(t.Context(), acme) })
	counting.await()
	p.mustSetLimits(hourly(9))
	p.mustCreate(acme, 2)
	p.mustSetLimits(projects(2))
	counting.open()
	require.NoError(t, wait())
	p.mustRefuse(acme)
}

func TestOldAndNewProcessesShareTheCounterOfANewMax(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2), hourly(9))
	old, next := s.start(), s.start()
	next.mustSetLimits(projects(4), hourly(8))
	next.mustCreate(acme, 1)
	old.mustCreate(acme, 1)
	assert.EqualValues(t, 2, old.mustRefuse(acme).Counter.Max)
	next.mustCreate(acme, 2)
	next.mustRefuse(acme)
	assert.Equal(t, byLimit{"projects": 4, "hourly": 4}, old.taken(acme))
}

func TestANewLimitLearnsOfOldProcessesCreatesByRecounts(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(9))
	old, next := s.start(), s.start()
	next.mustSetLimits(hourly(9), projects(3))
	next.mustCreate(acme, 1)
	old.mustCreate(acme, 2)
	s.advance(refreshEvery)
	assert.Equal(t, "projects", next.refusedBy(acme))
}

func TestAReservationEndsUnderTheLimitsThatGrantedIt(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2), capNamed("bytes", 100))
	p, old := s.start(), s.start()
	r := p.mustReserve(fileOf(50))
	p.mustSetLimits(hourly(1))
	require.NoError(t, r.Extend(t.Context()))
	s.table.Insert(fileOf(20))
	require.NoError(t, r.CommitFor(t.Context(), byLimit{"bytes": 20}))
	assert.Zero(t, reservationsIn(s))
	assert.Equal(t, byLimit{"projects": 1, "bytes": 20}, old.taken(acme))
}

func TestSetLimitsIsAtomic(t *testing.T) {
	t.Parallel()
	// Each set refuses, and a mixture of the two might not.
	sets := [][]rediscaps.Limit{{projects(0), hourly(999)}, {projects(999), hourly(0)}}
	p := newShop(t, sets[0]...).start()
	errs := together(200, func(i int) error {
		assert.NoError(t, p.SetLimits(sets[i%2]))
		assert.Contains(t, sets, p.Limits())
		return p.create(acme)
	})
	assert.Zero(t, granted(t, errs))
}

func TestAnInvalidSetIsRefusedWhole(t *testing.T) {
	t.Parallel()
	p := newShop(t, hourly(1)).start(withCounter(nil))
	for cause, limits := range map[string][]rediscaps.Limit{
		"Limits is empty": nil,
		"Limits[1].Max":   {hourly(5), projects(-1)},
		"Counter is nil":  {hourly(5), projects(1)},
	} {
		err := p.SetLimits(limits)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, cause)
		assert.Equal(t, []rediscaps.Limit{hourly(1)}, p.Limits())
	}
}

func TestALimiterSharesNoMemoryWithItsCaller(t *testing.T) {
	t.Parallel()
	fresh := func() []rediscaps.Limit {
		return []rediscaps.Limit{onlyIf(splitBy(projects(1), "user"), rediscaps.Has("user"))}
	}
	given := fresh()
	p := newShop(t, given...).start()
	for _, limits := range [][]rediscaps.Limit{given, p.Limits()} {
		limits[0].Max, limits[0].Variables[0], limits[0].Conditions[0] = 9, "team", rediscaps.Has("team")
	}
	assert.Equal(t, fresh(), p.Limits())
}
