package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestResumeFreesATryThatALateCommitHasMadeNeedless(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		old := p.MustReserve(jobOf(100))
		g.Advance(rig.GatewayLease + time.Minute)
		queued := p.MustReserve(jobOf(200).Lease(6 * time.Hour))
		p.MustReport(old, 30)

		_, err := p.Resume(t.Context(), job)
		assertDuplicate(t, err, false)
		p.AssertBudget(30, 0)
		require.NoError(t, queued.Commit(t.Context()))
		p.AssertBudget(30, 0)
	})
}

func TestResumeLeavesARunningRetryItsSlots(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"cap": rig.Projects(2), "concurrent": rig.JobsAtOnce(1)} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{limit, rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start()
				old := p.MustReserve(jobOf(100))
				g.Advance(rig.GatewayLease + time.Minute)
				retry := p.MustReserve(jobOf(200))
				g.Table.Insert(rig.Acme)
				require.NoError(t, old.Commit(t.Context()))

				_, err := p.Resume(t.Context(), job)
				assertDuplicate(t, err, false)
				p.MustRefuse(rig.AcmeTokens(1))
				assert.NoError(t, retry.Extend(t.Context()))
				require.NoError(t, retry.Cancel(t.Context()))
				p.MustReserve(rig.AcmeTokens(900))
			})
		})
	}
}

// overtakenRetry returns a retry that had stored a report of 80 when the first try committed 90.
func overtakenRetry(t *testing.T, g *rig.Gateway, p *rig.Process) *rediscaps.Reservation {
	t.Helper()
	old := p.MustReserve(jobOf(100))
	g.Advance(rig.GatewayLease + time.Minute)
	retry := p.MustReserve(jobOf(100))
	require.NoError(t, retry.Report("tokens", 80))
	require.NoError(t, retry.Extend(t.Context()))
	p.MustReport(old, 90)
	return retry
}

func TestARunningRetryPaysNothingOnceResumeHasFreedItsEstimate(t *testing.T) {
	for name, end := range map[string]func(*rediscaps.Reservation, context.Context) error{
		"Commit": (*rediscaps.Reservation).Commit, "Cancel": (*rediscaps.Reservation).Cancel, "killed": (*rediscaps.Reservation).Extend,
	} {
		t.Run(name, func(t *testing.T) {
			eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
				retry := overtakenRetry(t, g, p)

				_, err := p.Resume(t.Context(), job)
				assertDuplicate(t, err, false)
				require.NoError(t, retry.Extend(t.Context()))
				require.NoError(t, end(retry, t.Context()))
				g.Advance(rig.GatewayLease + time.Minute)
				p.RecountAcme()
				p.AssertBudget(90, 0)
			})
		})
	}
}

func TestATryWithOnlyGlobalPartsIsFoundAfterAnother(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.OnlyIf(rig.InTokens(rig.Hourly(1000)), rediscaps.Has("user")), rig.AsGlobal(rig.TokenBudget(1000))}
	for name, open := range map[string]func(*rediscaps.CountLimiter, context.Context, rediscaps.Request) (*rediscaps.Reservation, error){
		"Resume": (*rediscaps.CountLimiter).Resume, "Find": (*rediscaps.CountLimiter).Find,
	} {
		for _, fate := range []string{"cancelled", "lapsed"} {
			t.Run(name+" "+fate, func(t *testing.T) {
				rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
					p := g.Start()
					if first := p.MustReserve(jobOf(200).With("user", "ann")); fate == "cancelled" {
						require.NoError(t, first.Cancel(t.Context()))
					}
					g.Advance(rig.GatewayLease + time.Minute)
					p.MustReserve(jobOf(100))

					held, err := open(p.CountLimiter, t.Context(), job)
					require.NoError(t, err)
					require.NoError(t, held.Commit(t.Context()))
					p.AssertBudget(100, 0)
					_, err = open(p.CountLimiter, t.Context(), job)
					assertDuplicate(t, err, false)
					require.NoError(t, p.Refund(t.Context(), job))
					p.AssertBudget(0, 0)
				})
			})
		}
	}
}

func TestResumeTakesOverFromATryWhoseOwnRecordWasLost(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(1000))}
	g := rig.NewGateway(t, limits...)
	api, worker := g.Start(), g.Start()
	api.MustReserve(jobOf(100).Lease(6 * time.Hour))
	require.NoError(t, g.Admin.Del(t.Context(), keys.IDPrefix("shop", "acme", false)+keys.Escape("job 1")).Err())

	ownStep := api.HoldAfter("reserve")
	retry := rig.Background(t, func() error {
		_, err := api.Reserve(t.Context(), jobOf(100).Lease(6*time.Hour))
		return err
	})
	ownStep.Await()
	held, err := worker.Resume(t.Context(), job)
	require.NoError(t, err)
	ownStep.Open()
	require.NoError(t, retry())

	require.NoError(t, held.Commit(t.Context()))
	worker.AssertBudget(100, 0)
}

func TestAnIDThatWasCommittedOnlyGloballyIsADuplicateToResume(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.OnlyIf(rig.InTokens(rig.Hourly(1000)), rediscaps.Has("user")), rig.AsGlobal(rig.TokenBudget(1000))}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		old := p.MustReserve(jobOf(100))
		g.Advance(rig.GatewayLease + time.Minute)
		p.MustReserve(jobOf(200).With("user", "ann").Lease(6 * time.Hour))
		p.MustReport(old, 30)

		_, err := p.Resume(t.Context(), job)
		assertDuplicate(t, err, false)
		p.AssertBudget(30, 0)
	})
}

func TestResumeWaivesNothingOnABudgetThatNoTryHasPaid(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.AsGlobal(rig.InTokens(rig.Hourly(1000))), rig.OnlyIf(rig.TokenBudget(1000), rediscaps.Has("user"))}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		old := p.MustReserve(jobOf(100))
		g.Advance(rig.GatewayLease + time.Minute)
		retry := p.MustReserve(jobOf(100).With("user", "ann"))
		p.MustReport(old, 30)

		_, err := p.Resume(t.Context(), job)
		assertDuplicate(t, err, false)
		p.MustReport(retry, 80)
		assert.EqualValues(t, 80, p.CounterOf(rig.Acme.With("user", "ann"), limits[1].Name).Used)
	})
}
