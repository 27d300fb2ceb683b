package rediscaps_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestARequestIsChargedToAllItsLimitsOrToNone(t *testing.T) {
	t.Parallel()
	narrow, wide := capNamed("narrow", 3), capNamed("wide", 10)
	for _, limits := range [][]rediscaps.Limit{{narrow, wide, hourly(10)}, {hourly(10), wide, narrow}} {
		s := newShop(t, limits...)
		p := s.start()
		p.mustCreate(acme, 3)
		for range 2 {
			assert.Equal(t, "narrow", p.refusedBy(acme))
		}
		assert.Equal(t, byLimit{"narrow": 3, "wide": 3, "hourly": 3}, p.taken(acme))
		assert.Zero(t, p.available(acme))
		assert.Zero(t, reservationsIn(s))
	}
}

func TestATenantsLimitsAreDecidedInOneScriptCall(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(9), splitBy(capNamed("own", 9), "user"), hourly(9)).start()
	ann := acme.With("user", "ann")
	p.mustCreate(ann, 1)
	assert.Equal(t, [][]string{{"reserve"}, {"settle"}}, p.during(func() { p.mustCreate(ann, 1) }))
}

func TestRacingCallersKeepEveryLimit(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(20), splitBy(capNamed("own", 6), "user"), hourly(100))
	processes := []*process{s.start(), s.start(unobserved), s.start()}
	user := func(i int) rediscaps.Request { return acme.With("user", fmt.Sprint(i%4)) }
	errs := together(120, func(i int) error { return processes[i%3].create(user(i)) })

	assert.Equal(t, 20, granted(t, errs))
	assert.Equal(t, byLimit{"projects": 20, "hourly": 20}, processes[0].taken(acme))
	for i := range 4 {
		assert.LessOrEqual(t, processes[0].taken(user(i))["own"], int64(6))
	}
}

func TestARefusalThatWaitingWillNotFixComesFirst(t *testing.T) {
	t.Parallel()
	daily := rediscaps.Limit{Namespace: "shop", Name: "daily", Max: 1, Window: 24 * time.Hour}
	for name, c := range map[string]struct {
		limits []rediscaps.Limit // the first is the one to report
		waits  bool
	}{
		"a cap before a window":        {limits: []rediscaps.Limit{projects(1), hourly(1)}},
		"a global cap before a window": {limits: []rediscaps.Limit{asGlobal(projects(1)), hourly(1)}},
		"a cap before a global window": {limits: []rediscaps.Limit{projects(1), asGlobal(hourly(1))}},
		"the longer wait":              {limits: []rediscaps.Limit{daily, hourly(1)}, waits: true},
		"the longer wait, if global":   {limits: []rediscaps.Limit{asGlobal(daily), hourly(1)}, waits: true},
	} {
		t.Run(name, func(t *testing.T) {
			want := c.limits[0].Name
			for range 2 {
				p := newShop(t, c.limits...).start()
				p.mustCreate(acme, 1)
				refusal := p.mustRefuse(acme)
				assert.Equal(t, want, refusal.Counter.Key.Limit)
				assert.Equal(t, c.waits, refusal.RetryAfter > 0)
				slices.Reverse(c.limits)
			}
		})
	}
}

func TestAFullWindowHidesACapThatHasYetToBeCounted(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(1), splitBy(capNamed("own", 1), "user"))
	p := s.start()
	p.mustCreate(acme.With("user", "ann"), 1)
	s.table.Insert(acme.With("user", "bob"))
	assert.Equal(t, "own", p.refusedBy(acme.With("user", "ann")))
	assert.Equal(t, "hourly", p.refusedBy(acme.With("user", "bob")))

	s.advance(hourly(0).Window)
	assert.Equal(t, "own", p.refusedBy(acme.With("user", "bob")))
}

func TestAnAmountAboveMaxIsRefusedOnAFreshCounter(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects(3), hourly(3), asGlobal(projects(3))} {
		p := newShop(t, limit).start()
		refusal := p.mustRefuse(acme.N(4))
		assert.EqualValues(t, 4, refusal.Requested)
		assert.Zero(t, refusal.RetryAfter, "it can never fit")
		p.mustCreate(acme.N(3), 1)
	}
}

func TestOneOfARequestsCountersCanBeLostAlone(t *testing.T) {
	t.Parallel()
	s := newShop(t, capNamed("lost", 1), capNamed("safe", 5))
	p := s.start()
	r := p.mustReserve(acme)
	require.NoError(t, s.admin.Del(t.Context(), s.keys()[0]).Err())
	p.mustCreate(acme, 1)

	s.table.Insert(acme)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorContains(t, err, `"lost"`)
	assert.Equal(t, byLimit{"lost": 2, "safe": 2}, p.taken(acme))
}

func TestCountersComeInTheOrderOfTheLimits(t *testing.T) {
	t.Parallel()
	p := newShop(t, asGlobal(capNamed("z", 9)), hourly(4), asShadow(capNamed("a", 1))).start()
	counters, err := p.Counters(t.Context(), acme)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Counter{
		{Key: shopKey("z", ""), Max: 9},
		{Key: shopKey("hourly", "acme"), Max: 4, Window: time.Hour},
		{Key: shopKey("a", "acme"), Max: 1},
	}, counters)
	assert.EqualValues(t, 4, p.available(acme))
}

func TestTheMostLimitsApplyTogether(t *testing.T) {
	t.Parallel()
	var limits []rediscaps.Limit
	for i := range rediscaps.MaxLimits {
		limits = append(limits, capNamed(fmt.Sprint("limit-", i), int64(rediscaps.MaxLimits-i)))
	}
	s := newShop(t, limits...)
	p := s.start()
	p.mustCreate(acme, 1)
	assert.Equal(t, limits[len(limits)-1].Name, p.refusedBy(acme))
	assert.Zero(t, reservationsIn(s))
}
