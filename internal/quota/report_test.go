package quota_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAReportReplacesTheEstimateEvenPastTheLimit(t *testing.T) {
	t.Parallel()
	for _, limit := range rig.TokenLimits(1000) {
		rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			p := g.Start()
			p.MustUseTokens(900, 100)
			assert.Equal(t, rig.ByLimit{limit.Name: 100}, p.Taken(rig.Acme))
			p.MustUseTokens(0, 30)
			p.MustUseTokens(10, 2000)
			assert.Equal(t, rig.ByLimit{limit.Name: 2130}, p.Taken(rig.Acme))
			assert.EqualValues(t, 2130, p.MustRefuse(rig.AcmeTokens(0)).Counter.Used)
		})
	}
}

func TestAnEstimateOfZeroNeedsSomeRoom(t *testing.T) {
	t.Parallel()
	for _, limit := range rig.TokenLimits(10) {
		rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			p := g.Start()
			p.MustUseTokens(9, 9)
			p.MustUseTokens(0, 1)
			assert.Positive(t, p.MustRefuse(rig.AcmeTokens(0)).RetryAfter)
			require.ErrorIs(t, p.Spend(t.Context(), rig.AcmeTokens(0)), rediscaps.ErrLimitExceeded)
		})
	}
}

func TestWhatEachEndingCosts(t *testing.T) {
	t.Parallel()
	const noReport = -1
	for name, c := range map[string]struct {
		report                  int64
		failure                 error
		windows, budget, stored int64
	}{
		"success":                    {noReport, nil, 10, 10, 10},
		"failure":                    {noReport, rig.ErrDatabase, 10, 0, 0},
		"success with a report":      {4, nil, 4, 4, 4},
		"failure with a report":      {4, rig.ErrDatabase, 4, 4, 0},
		"success with a report of 0": {0, nil, 0, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, append(rig.TokenLimits(50), rig.InTokens(rig.Projects(50)), rig.JobsAtOnce(1)), func(t *testing.T, g *rig.Gateway) {
				p := g.Start()
				assert.Equal(t, c.failure, p.Do(t.Context(), rig.AcmeTokens(10), func(ctx context.Context) error {
					if c.report != noReport {
						require.NoError(t, errors.Join(p.Report(ctx, "tokens", 9), p.Report(ctx, "tokens", c.report)))
					}
					g.Table.Insert(rig.AcmeTokens(c.stored))
					return c.failure
				}))
				assert.Equal(t, rig.ByLimit{"hourly": c.windows, "sliding": c.windows, "budget": c.budget, "projects": c.stored, "jobs": 0}, p.Taken(rig.Acme))
			})
		})
	}
}

func TestWorkThatPanicsPaysWhatItReported(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(50), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		assert.Panics(t, func() {
			_ = p.Do(t.Context(), rig.AcmeTokens(10), func(ctx context.Context) error { panic(p.Report(ctx, "tokens", 25)) })
		})
		assert.Equal(t, rig.TokensTaken(25), p.Taken(rig.Acme))
	})
}

func TestALateReportFreesNothingInALaterWindowAndChargesItTheExcess(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(100)[:2], func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		lower, higher := p.MustReserve(rig.AcmeTokens(40)), p.MustReserve(rig.AcmeTokens(10))
		g.Advance(time.Hour + slidingBucket)
		p.MustUseTokens(50, 50)
		p.MustReport(lower, 1)
		p.MustReport(higher, 17)
		assert.Equal(t, rig.ByLimit{"hourly": 57, "sliding": 57}, p.Taken(rig.Acme))
	})
}

func TestALowReportFreesNothingThatWasChargedAfterAResetOrALoss(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenLimits(100)...)
	p := g.Start()
	for _, lose := range []func(){g.Flush, func() {
		for _, limit := range g.Limits {
			require.NoError(t, p.Reset(t.Context(), rig.ShopKey(limit.Name, "acme")))
		}
	}} {
		r := p.MustReserve(rig.AcmeTokens(40))
		lose()
		p.MustUseTokens(50, 50)
		p.MustReport(r, 0)
		assert.Equal(t, rig.TokensTaken(50), p.Taken(rig.Acme))
	}
}

func TestAReportChargesALimitThatWasAskedForNothing(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(10), rig.SlidingHour(10)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.Do(t.Context(), rig.Acme.N(0), func(ctx context.Context) error { return p.Report(ctx, "sliding", 3) }))
		assert.Equal(t, rig.ByLimit{"hourly": 0, "sliding": 3}, p.Taken(rig.Acme))
	})
}

func TestAReportSkipsALimitThatDoesNotApply(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.InTokens(rig.Hourly(10)), rig.OnlyIf(rig.TokenBudget(10), rediscaps.Has("paid"))}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustUseTokens(1, 3)
		assert.Equal(t, rig.ByLimit{"hourly": 3, "budget": 0}, p.Taken(rig.Acme.With("paid", "yes")))
	})
}

func TestACapTakesNoMoreThanWasReserved(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, append(rig.TokenLimits(50), rig.InTokens(rig.Projects(50))), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(rig.AcmeTokens(10))
		require.ErrorIs(t, r.Report("tokens", 11), rediscaps.ErrInvalid)
		require.NoError(t, r.Commit(t.Context()))
		assert.Equal(t, rig.ByLimit{"hourly": 11, "sliding": 11, "budget": 11, "projects": 10}, p.Taken(rig.Acme))
	})
}

func TestABadReportIsAnErrorAndKeepsTheLastGoodOne(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(50), func(t *testing.T, g *rig.Gateway) {
		p, other := g.Start(), g.Start()
		require.ErrorIs(t, p.Report(t.Context(), "tokens", 1), rediscaps.ErrConfig)
		var late func() error
		require.NoError(t, p.Do(t.Context(), rig.AcmeTokens(10), func(ctx context.Context) error {
			require.NoError(t, p.Report(ctx, "tokens", 7))
			require.ErrorIs(t, p.Report(ctx, "tokens", -1), rediscaps.ErrInvalid)
			require.ErrorIs(t, p.Report(ctx, "tokens", rediscaps.MaxAmount+1), rediscaps.ErrInvalid)
			require.ErrorIs(t, p.Report(ctx, "", 1), rediscaps.ErrConfig)
			require.ErrorContains(t, p.Report(ctx, "tokns", 1), `"tokns"`)
			require.ErrorIs(t, other.Report(ctx, "tokens", 1), rediscaps.ErrConfig)
			late = func() error { return p.Report(ctx, "tokens", 1) }
			return nil
		}))
		require.ErrorIs(t, late(), rediscaps.ErrConfig)
		assert.Equal(t, rig.TokensTaken(7), p.Taken(rig.Acme))
	})
}

func TestTheLargestReportsDoNotOverflow(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(50), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for _, r := range []*rediscaps.Reservation{p.MustReserve(rig.AcmeTokens(1)), p.MustReserve(rig.AcmeTokens(1))} {
			p.MustReport(r, rediscaps.MaxAmount)
		}
		p.RecountAcme()
		assert.Equal(t, rig.TokensTaken(rediscaps.MaxAmount), p.Taken(rig.Acme))
		p.MustRefuse(rig.AcmeTokens(0))
	})
}

func TestAPartialCommitLowersABudgetButCannotFollowAReport(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(50), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(rig.AcmeTokens(10))
		require.NoError(t, r.Report("tokens", 7))
		require.ErrorIs(t, r.CommitN(t.Context(), 0), rediscaps.ErrConfig)
		require.ErrorIs(t, r.CommitFor(t.Context(), rig.ByLimit{"tokens": 1}), rediscaps.ErrConfig)
		require.NoError(t, r.Commit(t.Context()))
		assert.Equal(t, rig.TokensTaken(7), p.Taken(rig.Acme))

		require.NoError(t, p.MustReserve(rig.AcmeTokens(10)).CommitN(t.Context(), 1))
		require.NoError(t, p.MustReserve(rig.AcmeTokens(10)).CommitFor(t.Context(), rig.ByLimit{"tokens": 2}))
		assert.Equal(t, rig.ByLimit{"hourly": 27, "sliding": 27, "budget": 10}, p.Taken(rig.Acme))
	})
}

func TestNestedWorkReportsToItsOwnLimiter(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, rig.TokenLimits(50), func(t *testing.T, g *rig.Gateway) {
		outer, inner := g.Start(), g.Start()
		require.NoError(t, outer.Do(t.Context(), rig.AcmeTokens(1), func(ctx context.Context) error {
			return inner.Do(ctx, rig.AcmeTokens(1), func(ctx context.Context) error {
				return errors.Join(outer.Report(ctx, "tokens", 2), inner.Report(ctx, "tokens", 3))
			})
		}))
		assert.Equal(t, rig.TokensTaken(2), outer.Taken(rig.Acme))
		assert.Equal(t, rig.TokensTaken(3), inner.Taken(rig.Acme))
	})
}

func TestALimitWithAUnitIsNeverChargedByDefault(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(9), rig.InTokens(rig.Projects(9)), rig.TokenBudget(9)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for _, err := range []error{p.Create(rig.Acme), p.Create(rig.Acme.N(0)), p.Create(rig.Acme.NFor("budget", 1)), p.Release(t.Context(), rig.Acme)} {
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, `NFor("tokens", n)`)
		}
		assert.EqualValues(t, 9, p.MustAvailable(rig.Acme), "a read needs no amount")

		p.MustCreate(rig.AcmeTokens(2).NFor("budget", 5), 1)
		assert.Equal(t, rig.ByLimit{"hourly": 1, "projects": 2, "budget": 5}, p.Taken(rig.Acme))
		p.MustDelete(rig.AcmeTokens(2))
		assert.Equal(t, rig.ByLimit{"hourly": 1, "projects": 0, "budget": 5}, p.Taken(rig.Acme))
	})
}

func TestAShadowsMissingAmountGoesToTheObserver(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(9), rig.AsShadow(rig.TokenBudget(9))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustCreate(rig.Acme, 1)
		failures := p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFailed)
		require.Len(t, failures, 1)
		require.ErrorIs(t, failures[0].Err, rediscaps.ErrConfig)
		assert.Equal(t, rig.ByLimit{"hourly": 1, "budget": 0}, p.Taken(rig.Acme))
	})
}

func TestSpendChargesForGoodAllOrNothing(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{rig.InTokens(rig.Hourly(50)), rig.InTokens(rig.SlidingHour(50)), rig.TokenBudget(20), rig.AsShadow(rig.Projects(1)), rig.AsShadow(rig.JobsAtOnce(1))}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		assert.Equal(t, 6, rig.Granted(t, rig.Together(20, func(int) error { return p.Spend(t.Context(), rig.AcmeTokens(3)) })))
		g.Advance(2 * rig.GatewayLease)
		p.RecountAcme()
		assert.Equal(t, rig.ByLimit{"hourly": 18, "sliding": 18, "budget": 18, "projects": 0, "jobs": 0}, p.Taken(rig.Acme))
	})
}

func TestSpendRefusesTheKindsThatNeedDo(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(9), rig.JobsAtOnce(9)} {
		rig.EachStore(t, []rediscaps.Limit{rig.Hourly(9), rig.OnlyIf(limit, rediscaps.Has("big"))}, func(t *testing.T, g *rig.Gateway) {
			p := g.Start()
			err := p.Spend(t.Context(), rig.Acme.With("big", "yes"))
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, "needs Do")
			require.NoError(t, p.Spend(t.Context(), rig.Acme))
			assert.Equal(t, rig.ByLimit{"hourly": 1}, p.Taken(rig.Acme))
		})
	}
}
