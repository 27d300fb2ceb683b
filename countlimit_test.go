package rediscaps_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestCreatesRunUpToTheLimit(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	s.table.Insert(acme)
	p := s.start()

	assert.EqualValues(t, 2, p.available(acme))
	p.mustCreate(acme, 2)
	refusal := p.mustRefuse(acme)

	key := rediscaps.Key{Namespace: "shop", Limit: "projects", Tenant: "acme"}
	assert.Equal(t, &rediscaps.LimitError{Counter: rediscaps.Counter{Key: key, Max: 3, Used: 3}, Requested: 1}, refusal)
	assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
	assert.EqualValues(t, 3, s.table.Total("acme"))
	assert.Zero(t, p.available(acme))
	assert.Equal(t, 1, s.table.Calls())
	p.mustCreate(rediscaps.For("other"), 3)
}

func TestALimitOfZeroAllowsNothing(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(0)).start()
	assert.Zero(t, p.mustRefuse(acme).RetryAfter)
}

func TestUnlimitedCreatesNeverCallCounter(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]int64{"from Max": rediscaps.Unlimited, "from MaxFunc": 1} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(limit))
			s.setPlan("acme", rediscaps.Unlimited)
			p := s.start()
			if limit != rediscaps.Unlimited {
				p = s.start(s.withPlans)
			}
			p.mustCreate(acme, 4)
			assert.Equal(t, [][]string{{"reserve"}}, p.during(func() { p.mustCreate(acme, 1) }), "nothing to commit")
			assert.Equal(t, rediscaps.Unlimited, p.available(acme))
			assert.Zero(t, s.table.Calls())

			assert.EqualValues(t, 5, p.counter(acme, "projects").Used, "Counters counts all the same")
			p.mustCreate(acme, 1)
			assert.EqualValues(t, 6, p.counter(acme, "projects").Used)
		})
	}
}

func TestAThousandCallersCreateExactlyTheLimit(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(100))
	var processes []*process
	for range 4 {
		processes = append(processes, s.start(), s.start(unobserved))
	}
	errs := together(1000, func(i int) error { return processes[i%8].create(acme) })

	assert.Equal(t, 100, granted(t, errs))
	assert.EqualValues(t, 100, s.table.Total("acme"))
	assert.LessOrEqual(t, s.table.Calls(), 3)
}

func TestTheLastSlotHasOneWinner(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	racers := []*process{s.start(), s.start()}
	for round := range 40 {
		req := rediscaps.For(fmt.Sprint("tenant-", round))
		s.table.Insert(req)
		switch round % 3 {
		case 1: // The counter is warm.
			require.EqualValues(t, 1, racers[0].available(req))
		case 2: // The slot has only just come free.
			racers[0].mustCreate(req, 1)
			racers[1].mustDelete(req)
		}
		require.Equal(t, 1, granted(t, together(2, func(i int) error { return racers[i].create(req) })), "round %d", round)
	}
}

func TestCreatesThatDoNotSucceedCostNothing(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(1)).start()

	err := p.Do(t.Context(), acme, func(context.Context) error { return errDatabase })
	assert.Same(t, errDatabase, err)

	assert.PanicsWithValue(t, "boom", func() {
		_ = p.Do(t.Context(), acme, func(context.Context) error { panic("boom") })
	})

	ctx, cancel := context.WithCancel(t.Context())
	err = p.Do(ctx, acme, func(ctx context.Context) error {
		cancel()
		return ctx.Err()
	})
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, p.Do(ctx, acme, p.shop.table.Create(acme)), context.Canceled)

	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
}

func TestRefusalsCostNoCounterCallAndWriteNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	p.mustCreate(acme, 1)
	before := s.hashes()
	for range 50 {
		require.Equal(t, [][]string{{"reserve"}}, p.during(func() { p.mustRefuse(acme) }))
	}
	assert.Equal(t, 1, s.table.Calls())
	assert.Equal(t, before, s.hashes())

	s.advance(recheckAfter)
	assert.Zero(t, granted(t, together(50, func(int) error { return p.create(acme) })))
	assert.Equal(t, 2, s.table.Calls(), "one recheck serves them all")
}

func TestAWarmDoIsTwoRoundTrips(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(5)).start()
	p.mustCreate(acme, 1)
	assert.Equal(t, [][]string{{"reserve"}, {"settle"}}, p.during(func() { p.mustCreate(acme, 1) }))
}

func TestADeleteFreesItsSlot(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p := s.start()
	p.mustCreate(acme, 2)

	s.table.Delete(acme)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, p.Release(cancelled, acme))
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
}

func TestARepeatedReleaseAdmitsNobody(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(2)).start()
	p.mustCreate(acme, 2)
	p.mustDelete(acme)
	for range 5 {
		require.NoError(t, p.Release(t.Context(), acme))
	}
	assert.EqualValues(t, 1, p.available(acme))
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
}

func TestAForgottenReleaseIsMadeUpFor(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	p.mustCreate(acme, 3)

	s.table.Delete(acme)
	p.mustRefuse(acme)
	s.advance(recheckAfter)
	assert.EqualValues(t, 1, p.available(acme), "a full counter is checked after RecheckAfter")

	s.table.Delete(acme)
	s.advance(recheckAfter)
	assert.EqualValues(t, 1, p.available(acme))
	s.advance(refreshEvery)
	assert.EqualValues(t, 2, p.available(acme), "any counter is after RefreshEvery")

	var drifts []int64
	for _, e := range p.events.of(rediscaps.OpRecount, rediscaps.OutcomeOK) {
		drifts = append(drifts, e.Drift)
	}
	assert.Equal(t, []int64{0, -1, -1}, drifts)
}

func TestReleaseCreatesNoKey(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	require.NoError(t, s.start().Release(t.Context(), acme))
	assert.Empty(t, s.keys())
}

func TestEveryKeyHasATTL(t *testing.T) {
	t.Parallel()
	perMinute := rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 9, Window: time.Minute}
	s := newShop(t, projects(2), perMinute)
	p, planned := s.start(), s.start(s.withPlans)
	p.mustCreate(acme, 1)
	require.NoError(t, p.mustReserve(acme).Extend(t.Context()))
	p.mustDelete(acme)
	require.NoError(t, planned.Refresh(t.Context(), rediscaps.For("refreshed")))
	s.table.SetError(errDatabase)
	require.Error(t, p.create(rediscaps.For("failed")))

	require.Len(t, s.keys(), 5)
	for _, key := range s.keys() {
		assert.Positive(t, s.admin.PTTL(t.Context(), key).Val(), key)
	}
	s.advance(12 * refreshEvery)
	assert.Empty(t, s.keys())
}

func TestAwkwardTenantsNeverCollide(t *testing.T) {
	t.Parallel()
	tenants := []string{
		"a", "A", "a ", "a+", "a%20", "a:b", "a%3Ab", "{", "}", "{}", "}a{", "{a}", "a}:c:projects", "*", "?", "[a]", `\`,
		"\n", "a\r\nb", "\x00", "\xff", "\xfe", "\uFFFD", "é", "e\u0301", `"`, strings.Repeat("\xff", rediscaps.MaxIDLength),
	}
	second := rediscaps.Limit{Namespace: "shop", Name: "{also}", Max: 5}
	s := newShop(t, projects(1), second) // On a Cluster, two keys must share a slot.
	p := s.start()
	for _, tenant := range tenants {
		p.mustCreate(rediscaps.For(tenant), 1)
	}
	for _, tenant := range tenants {
		assert.Equal(t, tenant, p.mustRefuse(rediscaps.For(tenant)).Counter.Key.Tenant)
	}
	assert.Len(t, s.keys(), 2*len(tenants))
}

func TestAmountsAreExactUpToMaxAmount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(rediscaps.MaxAmount))
	s.table.Insert(acme.N(123456789012345))
	p := s.start()
	p.mustCreate(acme.N(rediscaps.MaxAmount-123456789012345-2), 1)
	r := p.mustReserve(acme)
	require.NoError(t, r.Extend(t.Context()))
	assert.EqualValues(t, 1, p.available(acme))
	p.mustRefuse(acme.N(2))
	p.mustRefuse(acme.N(rediscaps.MaxAmount))

	require.NoError(t, p.Refresh(t.Context(), acme))
	p.mustCreate(acme, 1)
	assert.Equal(t, rediscaps.MaxAmount-1, p.mustRefuse(acme).Counter.Used)
}

func TestBadRequestsChangeNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	for cause, req := range map[string]rediscaps.Request{
		"tenant is empty":           {},
		"tenant is 1025 bytes long": rediscaps.For(strings.Repeat("x", 1025)),
		"amount -1":                 acme.N(-1),
		"amount 9007199254740992":   acme.N(rediscaps.MaxAmount + 1),
		"amount -2":                 acme.NFor("projects", -2),
	} {
		trips := p.during(func() {
			for _, err := range []error{p.create(req), p.Release(t.Context(), req)} {
				require.ErrorIs(t, err, rediscaps.ErrInvalid)
				require.ErrorContains(t, err, cause)
				assert.Equal(t, http.StatusBadRequest, rediscaps.StatusCode(err))
			}
		})
		assert.Empty(t, trips)
	}
	require.ErrorIs(t, p.Do(t.Context(), acme, nil), rediscaps.ErrConfig)
	assert.Empty(t, s.keys())
}

func TestAnAmountOfZeroIsGrantedWithoutIO(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(0)).start()
	assert.Empty(t, p.during(func() { p.mustCreate(acme.N(0), 1) }))
}

// Redis 7.2.4 writes these with an exponent, if a script lets it.
func TestRoundAmountsStayWholeNumbers(t *testing.T) {
	t.Parallel()
	const round = 1_000_000_000
	s := newShop(t, projects(5*round))
	s.table.Insert(acme.N(round))
	p := s.start()
	p.mustCreate(acme.N(round), 2)
	assert.EqualValues(t, 2*round, p.available(acme))
	assert.Equal(t, 1, s.table.Calls())
}
