package quota_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// outlived returns a try of 100 that has stored a report of 30 and lapsed. Nine later ones have cost 7 each.
// With told, its handle has seen it lapse.
func outlived(t *testing.T, g *rig.Gateway, p *rig.Process, told bool) *rediscaps.Reservation {
	t.Helper()
	old := p.MustReserve(jobOf(100))
	require.NoError(t, old.Report("tokens", 30))
	require.NoError(t, old.Extend(t.Context()))
	g.Advance(rig.GatewayLease + time.Minute)
	for i := range 9 {
		r := p.MustReserve(jobOf(10))
		require.NoError(t, r.Report("tokens", 7))
		require.NoError(t, r.Cancel(t.Context()))
		if told && i == 0 {
			require.ErrorIs(t, old.Extend(t.Context()), rediscaps.ErrLeaseLost)
		}
	}
	return old
}

func TestALateCommitAfterManyTriesPaysOnlyTheDifference(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		used int64
		told bool
	}{
		"as reported": {30, false}, "less": {20, false}, "above its estimate": {150, false}, "told of its lapse": {50, true},
	} {
		t.Run(name, func(t *testing.T) {
			eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
				p.MustReport(outlived(t, g, p, tc.told), tc.used)
				assert.Equal(t, rig.TokensTaken(63+tc.used), p.Taken(rig.Acme))

				p.MustSpend(500)
				require.NoError(t, p.Refund(t.Context(), job))
				assert.Equal(t, rig.TokensTaken(500), p.Taken(rig.Acme))
			})
		})
	}
}

func TestAfterManyTriesAnOldHandleHoldsNothingAndCancelsNothing(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		old := outlived(t, g, p, false)
		before := p.Taken(rig.Acme)
		assert.ErrorIs(t, old.Extend(t.Context()), rediscaps.ErrLeaseLost)
		assert.ErrorIs(t, old.GrowFor(t.Context(), "tokens", 1), rediscaps.ErrLeaseLost)
		require.NoError(t, old.Cancel(t.Context()))
		assert.Equal(t, before, p.Taken(rig.Acme))
	})
}

func TestADuplicateDoesNotQueueForRoom(t *testing.T) {
	t.Parallel()
	window := rig.InTokens(rig.Hourly(100))
	for name, limits := range map[string][]rediscaps.Limit{
		"own": {window}, "global": {rig.AsGlobal(window)}, "mixed": {rig.AsGlobal(window), rig.TokenBudget(1000)},
	} {
		t.Run(name, func(t *testing.T) {
			rig.OnLocalStore(t, limits, func(t *testing.T, g *rig.Gateway) {
				p, waited := g.Start(), make(chan error)
				again := func(req rediscaps.Request) error {
					ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
					defer cancel()
					return p.Spend(ctx, req.Wait(2*time.Hour))
				}
				held := p.MustReserve(jobOf(90))
				go func() { waited <- p.Spend(t.Context(), rig.AcmeTokens(50).Wait(2*time.Hour)) }()
				synctest.Wait()
				defer func() { assert.NoError(t, <-waited) }()

				assertDuplicate(t, again(jobOf(90)), true)
				require.NoError(t, held.Commit(t.Context()))
				assertDuplicate(t, again(jobOf(90)), false)
				assert.ErrorIs(t, again(rig.AcmeTokens(5).ID("new")), rediscaps.ErrLimitExceeded, "a new ID keeps its place in line")
			})
		})
	}
}

func TestATryWithOnlyGlobalPartsIsNoOrphan(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.OnlyIf(rig.InTokens(rig.Hourly(1000)), rediscaps.Has("user")), rig.AsGlobal(rig.TokenBudget(1000))}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		running := p.MustReserve(jobOf(100))
		_, err := p.Reserve(t.Context(), jobOf(200).With("user", "ann"))
		assertDuplicate(t, err, true)
		require.NoError(t, running.Extend(t.Context()))
		p.AssertBudget(0, 100)
	})
}

func TestATryThatWasRolledBackIsNotTakenForOneOfTheSum(t *testing.T) {
	t.Parallel()
	slot := rediscaps.Limit{Namespace: "shop", Name: "own", Max: 1, Concurrent: true}
	shared := rediscaps.Limit{Namespace: "shop", Name: "shared", Max: 1, Concurrent: true, Global: true}
	s := rig.NewShop(t, rig.Hourly(100), slot, shared)
	p, req := s.Start(), rig.Acme.ID("job")
	for range 6 {
		require.NoError(t, p.MustReserve(req).Cancel(t.Context()))
	}
	other := p.MustReserve(rediscaps.For("other"))
	p.Once("apply", func(send func() error) error { // The rollback runs twice, and then there is room.
		return errors.Join(send(), send(), other.Commit(t.Context()))
	})
	p.MustReserve(req.Wait(rig.Patience))
	assert.Equal(t, rig.ByLimit{"hourly": 7, "own": 1, "shared": 1}, p.Taken(rig.Acme))
}
