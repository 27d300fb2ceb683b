package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestCreatesRunUpToTheLimit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	s.Table.Insert(rig.Acme)
	p := s.Start()

	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme))
	p.MustCreate(rig.Acme, 2)
	refusal := p.MustRefuse(rig.Acme)

	key := rediscaps.Key{Namespace: "shop", Limit: "projects", Tenant: "acme"}
	assert.Equal(t, &rediscaps.LimitError{Counter: rediscaps.Counter{Key: key, Max: 3, Used: 3}, Requested: 1}, refusal)
	assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
	assert.EqualValues(t, 3, s.Table.Total("acme"))
	assert.Zero(t, p.MustAvailable(rig.Acme))
	assert.Equal(t, 1, s.Table.Calls())
	p.MustCreate(rediscaps.For("other"), 3)
}

func TestALimitOfZeroAllowsNothing(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(0)).Start()
	assert.Zero(t, p.MustRefuse(rig.Acme).RetryAfter)
}

func TestUnlimitedCreatesNeverCallCounter(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]int64{"from Max": rediscaps.Unlimited, "from MaxFunc": 1} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(limit))
			s.SetPlan("acme", rediscaps.Unlimited)
			p := s.Start()
			if limit != rediscaps.Unlimited {
				p = s.Start(s.WithPlans)
			}
			p.MustCreate(rig.Acme, 4)
			assert.Equal(t, [][]string{{"reserve"}}, p.During(func() { p.MustCreate(rig.Acme, 1) }), "nothing to commit")
			assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
			assert.Zero(t, s.Table.Calls())

			assert.EqualValues(t, 5, p.CounterOf(rig.Acme, "projects").Used, "Counters counts all the same")
			p.MustCreate(rig.Acme, 1)
			assert.EqualValues(t, 6, p.CounterOf(rig.Acme, "projects").Used)
		})
	}
}

// rareRecounts is for a test that counts the calls of Counter. On a real server and a
// busy machine, the default RecheckAfter can pass by itself.
func rareRecounts(cfg *rediscaps.CountConfig) {
	cfg.RefreshEvery, cfg.RecheckAfter = rig.GatewayRefresh, rig.GatewayRecheck
}

func TestAThousandCallersCreateExactlyTheLimit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(100))
	var processes []*rig.Process
	for range 4 {
		processes = append(processes, s.Start(rareRecounts), s.Start(rareRecounts, rig.Unobserved))
	}
	errs := rig.Together(1000, func(i int) error { return processes[i%8].Create(rig.Acme) })

	assert.Equal(t, 100, rig.Granted(t, errs))
	assert.EqualValues(t, 100, s.Table.Total("acme"))
	assert.LessOrEqual(t, s.Table.Calls(), 3)
}

func TestTheLastSlotHasOneWinner(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	racers := []*rig.Process{s.Start(), s.Start()}
	for round := range 40 {
		req := rediscaps.For(fmt.Sprint("tenant-", round))
		s.Table.Insert(req)
		switch round % 3 {
		case 1: // The counter is warm.
			require.EqualValues(t, 1, racers[0].MustAvailable(req))
		case 2: // The slot has only just come free.
			racers[0].MustCreate(req, 1)
			racers[1].MustDelete(req)
		}
		require.Equal(t, 1, rig.Granted(t, rig.Together(2, func(i int) error { return racers[i].Create(req) })), "round %d", round)
	}
}

func TestCreatesThatDoNotSucceedCostNothing(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1)).Start()

	err := p.Do(t.Context(), rig.Acme, func(context.Context) error { return rig.ErrDatabase })
	assert.Same(t, rig.ErrDatabase, err)

	assert.PanicsWithValue(t, "boom", func() {
		_ = p.Do(t.Context(), rig.Acme, func(context.Context) error { panic("boom") })
	})

	ctx, cancel := context.WithCancel(t.Context())
	err = p.Do(ctx, rig.Acme, func(ctx context.Context) error {
		cancel()
		return ctx.Err()
	})
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, p.Do(ctx, rig.Acme, p.Shop.Table.Create(rig.Acme)), context.Canceled)

	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
}

func TestRefusalsCostNoCounterCallAndWriteNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start(rareRecounts)
	p.MustCreate(rig.Acme, 1)
	before := s.Hashes()
	for range 50 {
		require.Equal(t, [][]string{{"reserve"}}, p.During(func() { p.MustRefuse(rig.Acme) }))
	}
	assert.Equal(t, 1, s.Table.Calls())
	assert.Equal(t, before, s.Hashes())

	s.Advance(rig.GatewayRecheck)
	assert.Zero(t, rig.Granted(t, rig.Together(50, func(int) error { return p.Create(rig.Acme) })))
	assert.Equal(t, 2, s.Table.Calls(), "one recheck serves them all")
}

func TestAWarmDoIsTwoRoundTrips(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5)).Start()
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, [][]string{{"reserve"}, {"settle"}}, p.During(func() { p.MustCreate(rig.Acme, 1) }))
}

func TestADeleteFreesItsSlot(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p := s.Start()
	p.MustCreate(rig.Acme, 2)

	s.Table.Delete(rig.Acme)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, p.Release(cancelled, rig.Acme))
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
}

func TestARepeatedReleaseAdmitsNobody(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(2)).Start()
	p.MustCreate(rig.Acme, 2)
	p.MustDelete(rig.Acme)
	for range 5 {
		require.NoError(t, p.Release(t.Context(), rig.Acme))
	}
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
}

func TestAForgottenReleaseIsMadeUpFor(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 3)

	s.Table.Delete(rig.Acme)
	p.MustRefuse(rig.Acme)
	s.Advance(rig.RecheckAfter)
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme), "a full counter is checked after RecheckAfter")

	s.Table.Delete(rig.Acme)
	s.Advance(rig.RecheckAfter)
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	s.Advance(rig.RefreshEvery)
	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme), "any counter is after RefreshEvery")

	var drifts []int64
	for _, e := range p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeOK) {
		drifts = append(drifts, e.Drift)
	}
	assert.Equal(t, []int64{0, -1, -1}, drifts)
}

func TestReleaseCreatesNoKey(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	require.NoError(t, s.Start().Release(t.Context(), rig.Acme))
	assert.Empty(t, s.Keys())
}

func TestEveryKeyHasATTL(t *testing.T) {
	t.Parallel()
	perMinute := rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 9, Window: time.Minute}
	s := rig.NewShop(t, rig.Projects(2), perMinute)
	p, planned := s.Start(), s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	require.NoError(t, p.MustReserve(rig.Acme).Extend(t.Context()))
	p.MustDelete(rig.Acme)
	require.NoError(t, planned.Refresh(t.Context(), rediscaps.For("refreshed")))
	s.Table.SetError(rig.ErrDatabase)
	require.Error(t, p.Create(rediscaps.For("failed")))

	require.Len(t, s.Keys(), 5)
	for _, key := range s.Keys() {
		assert.Positive(t, s.Admin.PTTL(t.Context(), key).Val(), key)
	}
	s.Advance(12 * rig.RefreshEvery)
	assert.Empty(t, s.Keys())
}

func TestAwkwardTenantsNeverCollide(t *testing.T) {
	t.Parallel()
	tenants := []string{
		"a", "A", "a ", "a+", "a%20", "a:b", "a%3Ab", "{", "}", "{}", "}a{", "{a}", "a}:c:projects", "*", "?", "[a]", `\`,
		"\n", "a\r\nb", "\x00", "\xff", "\xfe", "\uFFFD", "é", "e\u0301", `"`, strings.Repeat("\xff", rediscaps.MaxIDLength),
	}
	second := rediscaps.Limit{Namespace: "shop", Name: "{also}", Max: 5}
	s := rig.NewShop(t, rig.Projects(1), second) // On a Cluster, two keys must share a slot.
	p := s.Start()
	for _, tenant := range tenants {
		p.MustCreate(rediscaps.For(tenant), 1)
	}
	for _, tenant := range tenants {
		assert.Equal(t, tenant, p.MustRefuse(rediscaps.For(tenant)).Counter.Key.Tenant)
	}
	assert.Len(t, s.Keys(), 2*len(tenants))
}

func TestAmountsAreExactUpToMaxAmount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(rediscaps.MaxAmount))
	s.Table.Insert(rig.Acme.N(123456789012345))
	p := s.Start()
	p.MustCreate(rig.Acme.N(rediscaps.MaxAmount-123456789012345-2), 1)
	r := p.MustReserve(rig.Acme)
	require.NoError(t, r.Extend(t.Context()))
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	p.MustRefuse(rig.Acme.N(2))
	p.MustRefuse(rig.Acme.N(rediscaps.MaxAmount))

	require.NoError(t, p.Refresh(t.Context(), rig.Acme))
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, rediscaps.MaxAmount-1, p.MustRefuse(rig.Acme).Counter.Used)
}

func TestBadRequestsChangeNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	for cause, req := range map[string]rediscaps.Request{
		"tenant is empty":           {},
		"tenant is 1025 bytes long": rediscaps.For(strings.Repeat("x", 1025)),
		"amount -1":                 rig.Acme.N(-1),
		"amount 9007199254740992":   rig.Acme.N(rediscaps.MaxAmount + 1),
		"amount -2":                 rig.Acme.NFor("projects", -2),
	} {
		trips := p.During(func() {
			for _, err := range []error{p.Create(req), p.Release(t.Context(), req)} {
				require.ErrorIs(t, err, rediscaps.ErrInvalid)
				require.ErrorContains(t, err, cause)
				assert.Equal(t, http.StatusBadRequest, rediscaps.StatusCode(err))
			}
		})
		assert.Empty(t, trips)
	}
	require.ErrorIs(t, p.Do(t.Context(), rig.Acme, nil), rediscaps.ErrConfig)
	assert.Empty(t, s.Keys())
}

func TestAnAmountOfZeroIsGrantedWithoutIO(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(0)).Start()
	assert.Empty(t, p.During(func() { p.MustCreate(rig.Acme.N(0), 1) }))
}

// Redis 7.2.4 writes these with an exponent, if a script lets it.
func TestRoundAmountsStayWholeNumbers(t *testing.T) {
	t.Parallel()
	const round = 1_000_000_000
	s := rig.NewShop(t, rig.Projects(5*round))
	s.Table.Insert(rig.Acme.N(round))
	p := s.Start()
	p.MustCreate(rig.Acme.N(round), 2)
	assert.EqualValues(t, 2*round, p.MustAvailable(rig.Acme))
	assert.Equal(t, 1, s.Table.Calls())
}
