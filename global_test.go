package rediscaps_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestAGlobalLimitIsSharedByAllTenants(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2), asGlobal(capNamed("all", 4)))
	s.table.Insert(rediscaps.For("early"))
	p, other := s.start(), rediscaps.For("other")
	p.mustCreate(acme, 2)
	p.mustCreate(other, 1)
	assert.Equal(t, rediscaps.Counter{Key: shopKey("all", ""), Max: 4, Used: 4}, p.mustRefuse(other).Counter)
	assert.Zero(t, p.available(other))

	p.mustDelete(acme)
	p.mustCreate(other, 1)
}

func TestAGlobalLimitCanHaveVariables(t *testing.T) {
	t.Parallel()
	p := newShop(t, asGlobal(splitBy(projects(1), "zone"))).start()
	other := rediscaps.For("other")
	p.mustCreate(acme.With("zone", "eu"), 1)
	assert.Equal(t, shopKey("projects", "").With("zone", "eu"), p.mustRefuse(other.With("zone", "eu")).Counter.Key)
	p.mustCreate(other.With("zone", "us"), 1)
}

func TestAGlobalRefusalRollsBackTheFirstStep(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5), hourly(5), asGlobal(capNamed("all", 1)))
	p := s.start()
	p.mustCreate(rediscaps.For("other"), 1)
	for range 6 {
		assert.Equal(t, "all", p.refusedBy(acme))
	}
	assert.Zero(t, reservationsIn(s))
	assert.Equal(t, byLimit{"projects": 0, "hourly": 0, "all": 1}, p.taken(acme))
	assert.Zero(t, p.counter(acme, "hourly").ResetsIn, "no window has begun")
	assert.Len(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeGranted), 3, "only the first create's")
}

func TestARepeatedRollbackGivesBackOnce(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(5), hourly(5), asGlobal(capNamed("all", 2))).start()
	p.mustCreate(acme, 2)
	p.mustRefuse(acme)
	p.last("settle")()
	assert.Equal(t, byLimit{"projects": 2, "hourly": 2, "all": 2}, p.taken(acme))
}

func TestATenantsRefusalTakesNothingGlobal(t *testing.T) {
	t.Parallel()
	p := newShop(t, asGlobal(hourly(5)), projects(1)).start()
	p.mustCreate(acme, 1)
	assert.Equal(t, "projects", p.refusedBy(acme))
	assert.Equal(t, byLimit{"hourly": 1, "projects": 1}, p.taken(acme))
}

func TestAFailedGlobalStepRollsBackTheFirst(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(5), asGlobal(projects(5)))
	p := s.start()
	s.table.SetError(errDatabase)
	require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
	s.table.SetError(nil)
	assert.Equal(t, byLimit{"hourly": 0, "projects": 0}, p.taken(acme))
}

func TestACallerWhoLeavesBetweenTheStepsIsChargedNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(5), asGlobal(projects(5)))
	p, counting := s.start(), s.holdCount()
	ctx, cancel := context.WithCancel(t.Context())
	wait := background(t, func() error { return p.Do(ctx, acme, s.table.Create(acme)) })
	counting.await()
	assert.Equal(t, map[rediscaps.Key]int64{shopKey("hourly", "acme"): 1}, listedUse(t, p.ListTenant(t.Context(), "acme")))
	cancel()
	require.ErrorIs(t, wait(), context.Canceled)
	counting.open()
	assert.Equal(t, byLimit{"hourly": 0, "projects": 0}, p.taken(acme))
}

func TestARollbackDoesNotRefundALaterWindow(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(5), onlyIf(asGlobal(projects(0)), rediscaps.Has("gpu")))
	// With a MaxFunc the key, and the reservation in it, outlive the window.
	longLived := func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = 2 * hourly(0).Window }
	slow, other := s.start(s.withPlans, longLived), s.start(s.withPlans, longLived)
	require.EqualValues(t, 5, slow.available(acme)) // Or the global cap would be asked first.
	rollingBack := slow.holdBefore("apply")
	wait := background(t, func() error { return slow.create(acme.With("gpu", "1")) })
	rollingBack.await()

	s.advance(hourly(0).Window)
	other.mustCreate(acme, 2)
	rollingBack.open()
	require.ErrorIs(t, wait(), rediscaps.ErrLimitExceeded)
	assert.Equal(t, byLimit{"hourly": 2}, other.taken(acme))
}

func TestRacingTenantsKeepAGlobalLimit(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(50), asGlobal(capNamed("all", 25)))
	processes := []*process{s.start(), s.start(unobserved)}
	tenant := func(i int) rediscaps.Request { return rediscaps.For(fmt.Sprint("tenant-", i%5)) }
	assert.Equal(t, 25, granted(t, together(100, func(i int) error { return processes[i%2].create(tenant(i)) })))
	for i := range 5 {
		assert.Equal(t, byLimit{"projects": s.table.Total(tenant(i).Tenant()), "all": 25}, processes[0].taken(tenant(i)))
	}
}

func TestAGlobalRefusalRollsBackTheFirstStepWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(1), asGlobal(capNamed("all", 1))).start()
	p.setDown(true)
	other := rediscaps.For("other")
	p.mustCreate(other, 1)
	assert.Equal(t, "all", p.refusedBy(acme))
	p.mustDelete(other)
	p.mustCreate(acme, 1)
}
