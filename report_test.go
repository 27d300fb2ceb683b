package rediscaps_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestAReportReplacesTheEstimateEvenPastTheLimit(t *testing.T) {
	t.Parallel()
	for _, limit := range tokenLimits(1000) {
		eachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			p := g.start()
			p.mustUseTokens(900, 100)
			assert.Equal(t, byLimit{limit.Name: 100}, p.taken(acme))
			p.mustUseTokens(0, 30)
			p.mustUseTokens(10, 2000)
			assert.Equal(t, byLimit{limit.Name: 2130}, p.taken(acme))
			assert.EqualValues(t, 2130, p.mustRefuse(acmeTokens(0)).Counter.Used)
		})
	}
}

func TestAnEstimateOfZeroNeedsSomeRoom(t *testing.T) {
	t.Parallel()
	for _, limit := range tokenLimits(10) {
		eachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			p := g.start()
			p.mustUseTokens(9, 9)
			p.mustUseTokens(0, 1)
			assert.Positive(t, p.mustRefuse(acmeTokens(0)).RetryAfter)
			require.ErrorIs(t, p.Spend(t.Context(), acmeTokens(0)), rediscaps.ErrLimitExceeded)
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
		"failure":                    {noReport, errDatabase, 10, 0, 0},
		"success with a report":      {4, nil, 4, 4, 4},
		"failure with a report":      {4, errDatabase, 4, 4, 0},
		"success with a report of 0": {0, nil, 0, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, append(tokenLimits(50), inTokens(projects(50)), jobsAtOnce(1)), func(t *testing.T, g *gateway) {
				p := g.start()
				assert.Equal(t, c.failure, p.Do(t.Context(), acmeTokens(10), func(ctx context.Context) error {
					if c.report != noReport {
						require.NoError(t, errors.Join(p.Report(ctx, "tokens", 9), p.Report(ctx, "tokens", c.report)))
					}
					g.table.Insert(acmeTokens(c.stored))
					return c.failure
				}))
				assert.Equal(t, byLimit{"hourly": c.windows, "sliding": c.windows, "budget": c.budget, "projects": c.stored, "jobs": 0}, p.taken(acme))
			})
		})
	}
}

func TestWorkThatPanicsPaysWhatItReported(t *testing.T) {
	t.Parallel()
	eachStore(t, tokenLimits(50), func(t *testing.T, g *gateway) {
		p := g.start()
		assert.Panics(t, func() {
			_ = p.Do(t.Context(), acmeTokens(10), func(ctx context.Context) error { panic(p.Report(ctx, "tokens", 25)) })
		})
		assert.Equal(t, tokensTaken(25), p.taken(acme))
	})
}

func TestALateReportFreesNothingInALaterWindowAndChargesItTheExcess(t *testing.T) {
	t.Parallel()
	eachStore(t, tokenLimits(100)[:2], func(t *testing.T, g *gateway) {
		p := g.start()
		lower, higher := p.mustReserve(acmeTokens(40)), p.mustReserve(acmeTokens(10))
		g.advance(time.Hour + slidingBucket)
		p.mustUseTokens(50, 50)
		p.mustReport(lower, 1)
		p.mustReport(higher, 17)
		assert.Equal(t, byLimit{"hourly": 57, "sliding": 57}, p.taken(acme))
	})
}

func TestALowReportFreesNothingThatWasChargedAfterAResetOrALoss(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenLimits(100)...)
	p := g.start()
	for _, lose := range []func(){g.flush, func() {
		for _, limit := range g.limits {
			require.NoError(t, p.Reset(t.Context(), shopKey(limit.Name, "acme")))
		}
	}} {
		r := p.mustReserve(acmeTokens(40))
		lose()
		p.mustUseTokens(50, 50)
		p.mustReport(r, 0)
		assert.Equal(t, tokensTaken(50), p.taken(acme))
	}
}

func TestAReportChargesALimitThatWasAskedForNothing(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{hourly(10), slidingHour(10)}, func(t *testing.T, g *gateway) {
		p := g.start()
		require.NoError(t, p.Do(t.Context(), acme.N(0), func(ctx context.Context) error { return p.Report(ctx, "sliding", 3) }))
		assert.Equal(t, byLimit{"hourly": 0, "sliding": 3}, p.taken(acme))
	})
}

func TestAReportSkipsALimitThatDoesNotApply(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{inTokens(hourly(10)), onlyIf(tokenBudget(10), rediscaps.Has("paid"))}
	eachStore(t, limits, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustUseTokens(1, 3)
		assert.Equal(t, byLimit{"hourly": 3, "budget": 0}, p.taken(acme.With("paid", "yes")))
	})
}

func TestACapTakesNoMoreThanWasReserved(t *testing.T) {
	t.Parallel()
	eachStore(t, append(tokenLimits(50), inTokens(projects(50))), func(t *testing.T, g *gateway) {
		p := g.start()
		r := p.mustReserve(acmeTokens(10))
		require.ErrorIs(t, r.Report("tokens", 11), rediscaps.ErrInvalid)
		require.NoError(t, r.Commit(t.Context()))
		assert.Equal(t, byLimit{"hourly": 11, "sliding": 11, "budget": 11, "projects": 10}, p.taken(acme))
	})
}

func TestABadReportIsAnErrorAndKeepsTheLastGoodOne(t *testing.T) {
	t.Parallel()
	eachStore(t, tokenLimits(50), func(t *testing.T, g *gateway) {
		p, other := g.start(), g.start()
		require.ErrorIs(t, p.Report(t.Context(), "tokens", 1), rediscaps.ErrConfig)
		var late func() error
		require.NoError(t, p.Do(t.Context(), acmeTokens(10), func(ctx context.Context) error {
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
		assert.Equal(t, tokensTaken(7), p.taken(acme))
	})
}

func TestTheLargestReportsDoNotOverflow(t *testing.T) {
	t.Parallel()
	eachStore(t, tokenLimits(50), func(t *testing.T, g *gateway) {
		p := g.start()
		for _, r := range []*rediscaps.Reservation{p.mustReserve(acmeTokens(1)), p.mustReserve(acmeTokens(1))} {
			p.mustReport(r, rediscaps.MaxAmount)
		}
		p.recountAcme()
		assert.Equal(t, tokensTaken(rediscaps.MaxAmount), p.taken(acme))
		p.mustRefuse(acmeTokens(0))
	})
}

func TestAPartialCommitLowersABudgetButCannotFollowAReport(t *testing.T) {
	t.Parallel()
	eachStore(t, tokenLimits(50), func(t *testing.T, g *gateway) {
		p := g.start()
		r := p.mustReserve(acmeTokens(10))
		require.NoError(t, r.Report("tokens", 7))
		require.ErrorIs(t, r.CommitN(t.Context(), 0), rediscaps.ErrConfig)
		require.ErrorIs(t, r.CommitFor(t.Context(), byLimit{"tokens": 1}), rediscaps.ErrConfig)
		require.NoError(t, r.Commit(t.Context()))
		assert.Equal(t, tokensTaken(7), p.taken(acme))

		require.NoError(t, p.mustReserve(acmeTokens(10)).CommitN(t.Context(), 1))
		require.NoError(t, p.mustReserve(acmeTokens(10)).CommitFor(t.Context(), byLimit{"tokens": 2}))
		assert.Equal(t, byLimit{"hourly": 27, "sliding": 27, "budget": 10}, p.taken(acme))
	})
}

func TestNestedWorkReportsToItsOwnLimiter(t *testing.T) {
	t.Parallel()
	onLocalStore(t, tokenLimits(50), func(t *testing.T, g *gateway) {
		outer, inner := g.start(), g.start()
		require.NoError(t, outer.Do(t.Context(), acmeTokens(1), func(ctx context.Context) error {
			return inner.Do(ctx, acmeTokens(1), func(ctx context.Context) error {
				return errors.Join(outer.Report(ctx, "tokens", 2), inner.Report(ctx, "tokens", 3))
			})
		}))
		assert.Equal(t, tokensTaken(2), outer.taken(acme))
		assert.Equal(t, tokensTaken(3), inner.taken(acme))
	})
}

func TestALimitWithAUnitIsNeverChargedByDefault(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{hourly(9), inTokens(projects(9)), tokenBudget(9)}, func(t *testing.T, g *gateway) {
		p := g.start()
		for _, err := range []error{p.create(acme), p.create(acme.N(0)), p.create(acme.NFor("budget", 1)), p.Release(t.Context(), acme)} {
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, `NFor("tokens", n)`)
		}
		assert.EqualValues(t, 9, p.available(acme), "a read needs no amount")

		p.mustCreate(acmeTokens(2).NFor("budget", 5), 1)
		assert.Equal(t, byLimit{"hourly": 1, "projects": 2, "budget": 5}, p.taken(acme))
		p.mustDelete(acmeTokens(2))
		assert.Equal(t, byLimit{"hourly": 1, "projects": 0, "budget": 5}, p.taken(acme))
	})
}

func TestAShadowsMissingAmountGoesToTheObserver(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{hourly(9), asShadow(tokenBudget(9))}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustCreate(acme, 1)
		failures := p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFailed)
		require.Len(t, failures, 1)
		require.ErrorIs(t, failures[0].Err, rediscaps.ErrConfig)
		assert.Equal(t, byLimit{"hourly": 1, "budget": 0}, p.taken(acme))
	})
}

func TestSpendChargesForGoodAllOrNothing(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{inTokens(hourly(50)), inTokens(slidingHour(50)), tokenBudget(20), asShadow(projects(1)), asShadow(jobsAtOnce(1))}
	eachStore(t, limits, func(t *testing.T, g *gateway) {
		p := g.start()
		assert.Equal(t, 6, granted(t, together(20, func(int) error { return p.Spend(t.Context(), acmeTokens(3)) })))
		g.advance(2 * gatewayLease)
		p.recountAcme()
		assert.Equal(t, byLimit{"hourly": 18, "sliding": 18, "budget": 18, "projects": 0, "jobs": 0}, p.taken(acme))
	})
}

func TestSpendRefusesTheKindsThatNeedDo(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects(9), jobsAtOnce(9)} {
		eachStore(t, []rediscaps.Limit{hourly(9), onlyIf(limit, rediscaps.Has("big"))}, func(t *testing.T, g *gateway) {
			p := g.start()
			err := p.Spend(t.Context(), acme.With("big", "yes"))
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, "needs Do")
			require.NoError(t, p.Spend(t.Context(), acme))
			assert.Equal(t, byLimit{"hourly": 1}, p.taken(acme))
		})
	}
}
