package quota_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

var job = rig.Acme.ID("job 1")

func jobOf(tokens int64) rediscaps.Request { return job.NFor("tokens", tokens) }

func assertDuplicate(t *testing.T, err error, running bool) {
	t.Helper()
	var duplicate *rediscaps.DuplicateError
	require.ErrorAs(t, err, &duplicate)
	assert.Equal(t, rediscaps.DuplicateError{ID: "job 1", Running: running}, *duplicate)
	assert.Equal(t, 409, rediscaps.StatusCode(err))
}

// eachLayout runs a test under a window, a sliding limit and a budget of 1,000 tokens, of
// which none, one or all are Global.
func eachLayout(t *testing.T, test func(*testing.T, *rig.Gateway, *rig.Process)) {
	t.Parallel()
	for name, globals := range map[string]int{"own": 0, "mixed": 1, "global": 3} {
		t.Run(name, func(t *testing.T) {
			limits := rig.TokenLimits(1000)
			for i := range globals {
				limits[2-i].Global = true
			}
			rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) { test(t, g, g.Start()) })
		})
	}
}

func mustResume(t *testing.T, p *rig.Process) *rediscaps.Reservation {
	t.Helper()
	r, err := p.Resume(t.Context(), job)
	require.NoError(t, err)
	return r
}

func TestARetriedSpendCountsOnceUntilItsIDIsForgotten(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		require.NoError(t, p.Spend(t.Context(), jobOf(300)))
		assertDuplicate(t, p.Spend(t.Context(), jobOf(300)), false)
		assertDuplicate(t, p.Do(t.Context(), jobOf(5000), func(context.Context) error { panic("it ran") }), false)
		require.NoError(t, p.Spend(t.Context(), rediscaps.For("other").ID("job 1").NFor("tokens", 0)))
		assert.Equal(t, rig.TokensTaken(300), p.Taken(rig.Acme))
		assert.Equal(t, "job 1", p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeDuplicate)[0].ID)

		g.Advance(25 * time.Hour)
		require.NoError(t, p.Spend(t.Context(), jobOf(1)))
	})
}

func TestOneOfACrowdWithOneIDRuns(t *testing.T) {
	eachLayout(t, func(t *testing.T, _ *rig.Gateway, p *rig.Process) {
		ran := 0
		for _, err := range rig.Together(60, func(i int) error {
			return p.Spend(t.Context(), rig.AcmeTokens(10).ID(fmt.Sprint("call ", i%20)))
		}) {
			if err == nil {
				ran++
			} else {
				require.ErrorIs(t, err, rediscaps.ErrDuplicate)
			}
		}
		assert.Equal(t, 20, ran)
		assert.Equal(t, rig.TokensTaken(200), p.Taken(rig.Acme))
	})
}

func TestARefusedOrCancelledIDIsDecidedAfresh(t *testing.T) {
	eachLayout(t, func(t *testing.T, _ *rig.Gateway, p *rig.Process) {
		require.ErrorIs(t, p.Spend(t.Context(), jobOf(1001)), rediscaps.ErrLimitExceeded)
		require.ErrorIs(t, p.Refund(t.Context(), job), rediscaps.ErrNotFound)
		for range 9 {
			r := p.MustReserve(jobOf(100))
			assertDuplicate(t, p.Record(t.Context(), jobOf(1)), true)
			require.ErrorIs(t, p.Refund(t.Context(), job), rediscaps.ErrInvalid)
			require.NoError(t, r.Report("tokens", 7))
			require.NoError(t, r.Cancel(t.Context()))
		}
		_, err := p.Resume(t.Context(), job)
		require.ErrorIs(t, err, rediscaps.ErrNotFound)
		p.MustReport(p.MustReserve(jobOf(100)), 150)
		assert.Equal(t, rig.TokensTaken(213), p.Taken(rig.Acme))

		p.MustSpend(5)
		for range 2 {
			require.NoError(t, p.Refund(t.Context(), job))
			assert.Equal(t, rig.TokensTaken(5), p.Taken(rig.Acme))
		}
		assertDuplicate(t, p.Spend(t.Context(), jobOf(1)), false)
	})
}

func TestAJobIsHeldForItsOwnLeaseAndEndsInAnotherHandle(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		first := p.MustReserve(jobOf(600).Lease(50 * time.Minute))
		require.NoError(t, first.Report("tokens", 30))
		require.NoError(t, first.Extend(t.Context()))
		g.Advance(45 * time.Minute)
		p.RecountAcme()
		p.AssertBudget(0, 600)

		second := mustResume(t, p)
		require.ErrorIs(t, first.Extend(t.Context()), rediscaps.ErrLeaseLost)
		require.ErrorIs(t, first.GrowFor(t.Context(), "tokens", 1), rediscaps.ErrLeaseLost)
		require.NoError(t, first.Cancel(t.Context()))
		require.NoError(t, second.GrowFor(t.Context(), "tokens", 100))
		p.AssertBudget(0, 700)
		p.MustReport(second, 50)
		assert.Equal(t, rig.TokensTaken(80), p.Taken(rig.Acme))

		_, err := p.Resume(t.Context(), job)
		assertDuplicate(t, err, false)
	})
}

func TestALapsedJobTakesItsAmountsAgainAndPaysItsReportOnce(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		killed := p.MustReserve(jobOf(600))
		require.NoError(t, killed.Report("tokens", 30))
		require.NoError(t, killed.Extend(t.Context()))
		g.Advance(rig.GatewayLease + time.Minute)
		require.ErrorIs(t, p.Refund(t.Context(), job), rediscaps.ErrInvalid)
		p.RecountAcme()
		p.AssertBudget(30, 0)

		again := mustResume(t, p)
		p.AssertBudget(30, 570)
		require.NoError(t, again.Report("tokens", 20))
		require.NoError(t, again.Extend(t.Context()))
		g.Advance(rig.GatewayLease + time.Minute)
		p.MustReport(mustResume(t, p), 5)
		assert.Equal(t, rig.TokensTaken(55), p.Taken(rig.Acme))

		require.NoError(t, killed.Commit(t.Context()))
		require.NoError(t, p.Refund(t.Context(), job))
		assert.Equal(t, rig.TokensTaken(0), p.Taken(rig.Acme))
	})
}

func TestALapsedJobIsRefusedIfItsRoomHasGone(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Projects(1), rig.AsGlobal(rig.JobsAtOnce(1))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustReserve(job)
		g.Advance(rig.GatewayLease + time.Minute)
		other := p.MustReserve(rediscaps.For("other"))
		_, err := p.Resume(t.Context(), job)
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		assert.Zero(t, p.Taken(rig.Acme)["projects"])

		require.NoError(t, other.Cancel(t.Context()))
		r := mustResume(t, p)
		assert.Equal(t, rig.ByLimit{"projects": 1, "jobs": 1}, p.Taken(rig.Acme))
		g.Table.Insert(rig.Acme)
		require.NoError(t, r.Commit(t.Context()))
		assert.Equal(t, rig.ByLimit{"projects": 1, "jobs": 0}, p.Taken(rig.Acme))
	})
}

func TestTheFirstCommitByAnyHandleCounts(t *testing.T) {
	t.Parallel()
	for name, next := range map[string]func(*testing.T, *rig.Gateway, *rig.Process) *rediscaps.Reservation{
		"resumed": func(t *testing.T, _ *rig.Gateway, p *rig.Process) *rediscaps.Reservation { return mustResume(t, p) },
		"resumed and cancelled": func(t *testing.T, _ *rig.Gateway, p *rig.Process) *rediscaps.Reservation {
			require.NoError(t, mustResume(t, p).Cancel(t.Context()))
			return p.MustReserve(jobOf(200))
		},
		"lapsed and tried again": func(_ *testing.T, g *rig.Gateway, p *rig.Process) *rediscaps.Reservation {
			g.Advance(rig.GatewayLease + time.Minute)
			return p.MustReserve(jobOf(200))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start()
				old := p.MustReserve(jobOf(100))
				newer := next(t, g, p)
				require.NoError(t, old.Commit(t.Context()))
				p.MustReport(newer, 999)
				p.AssertBudget(100, 0)
			})
		})
	}
}

func TestRecordChargesPastTheLimitOnce(t *testing.T) {
	eachLayout(t, func(t *testing.T, _ *rig.Gateway, p *rig.Process) {
		p.MustSpend(600)
		for range 2 {
			require.NoError(t, p.Record(t.Context(), jobOf(500)))
		}
		require.ErrorIs(t, p.Record(t.Context(), jobOf(501)), rediscaps.ErrInvalid)
		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(1)))
		assert.Equal(t, rig.TokensTaken(1101), p.Taken(rig.Acme))
	})
}

func TestRecordPassesOverWhatBeganAfterItsTime(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, append(rig.TokenLimits(1000), rig.Projects(0)), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		record := func(n int64, ago time.Duration) error {
			return p.Record(t.Context(), rig.AcmeTokens(n).ID(fmt.Sprint(n)).At(g.Now().Add(-ago)))
		}
		taken := func(window, sliding, budget int64) {
			t.Helper()
			assert.Equal(t, rig.ByLimit{"hourly": window, "sliding": sliding, "budget": budget, "projects": 0}, p.Taken(rig.Acme))
		}
		require.NoError(t, record(1, 40*time.Minute))
		require.NoError(t, record(10, 50*time.Minute))
		require.NoError(t, record(100, 2*time.Hour))
		require.NoError(t, record(1000, 40*24*time.Hour))
		require.ErrorIs(t, record(2, -2*time.Minute), rediscaps.ErrInvalid)
		taken(1, 11, 111)

		g.Advance(15 * time.Minute)
		taken(1, 1, 111)
		for _, id := range []string{"1000", "100", "1"} {
			require.NoError(t, p.Refund(t.Context(), rig.Acme.ID(id)))
		}
		taken(0, 0, 10)
	})
}

func TestARecordedRowCountsOnceAndItsRefundHoldsOnceItIsGone(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"row count record", "record row count", "row record", "row count record count"} {
		t.Run(order, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				table := int64(50)
				p := g.Start(func(cfg *rediscaps.CountConfig) {
					cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return table, nil }
				})
				for step := range strings.FieldsSeq(order) {
					switch step {
					case "row":
						table += 400
					case "count":
						p.RecountAcme()
					default:
						require.NoError(t, p.Record(t.Context(), jobOf(400)))
					}
				}
				p.AssertBudget(450, 0)

				require.NoError(t, p.Refund(t.Context(), job))
				p.RecountAcme()
				p.AssertBudget(450, 0)
				table -= 400
				p.RecountAcme()
				p.AssertBudget(50, 0)
			})
		})
	}
}

func TestARefundGivesNothingToALaterWindowOrAfterAReset(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.TokenLimits(1000), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.Spend(t.Context(), jobOf(300)))
		g.Advance(2 * time.Hour)
		p.ResetBudget()
		p.MustSpend(400)
		require.NoError(t, p.Refund(t.Context(), job))
		assert.Equal(t, rig.TokensTaken(400), p.Taken(rig.Acme))
	})
}

func TestUseStopsAStreamAtTheLimitInFewSteps(t *testing.T) {
	eachLayout(t, func(t *testing.T, _ *rig.Gateway, p *rig.Process) {
		for _, req := range []rediscaps.Request{rig.AcmeTokens(100), jobOf(100)} {
			sent, before := 0, len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeGranted))
			err := p.Do(t.Context(), req, func(ctx context.Context) (err error) {
				for ; err == nil && sent < 25_000; sent++ {
					err = p.Use(ctx, "tokens", 1)
				}
				return err
			})
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			assert.Equal(t, 1001, sent)
			assert.Equal(t, rig.TokensTaken(1000), p.Taken(rig.Acme))
			assert.Less(t, (len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeGranted))-before)/3, 60)
			counters, err := p.Counters(t.Context(), rig.Acme)
			require.NoError(t, err)
			for _, c := range counters {
				require.NoError(t, p.Reset(t.Context(), c.Key))
			}
		}
	})
}

func TestAnIDTakesNoMoreRoundTrips(t *testing.T) {
	t.Parallel()
	limits := rig.FiveKinds(1000)
	limits[1].Global = true
	p := rig.NewGateway(t, limits...).Start()
	do := func(req rediscaps.Request) int {
		return len(p.During(func() {
			require.NoError(t, p.Do(t.Context(), req.NFor("tokens", 9), func(ctx context.Context) error { return p.Report(ctx, "tokens", 5) }))
		}))
	}
	do(rig.Acme.ID("warm"))
	assert.LessOrEqual(t, do(job), do(rig.Acme))
}

func TestAStepWhoseReplyIsLostCountsOnce(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, append(rig.TokenLimits(1000), rig.JobsAtOnce(1))...)
	p := g.Start()
	p.MustUseTokens(1, 1)
	twice := func(send func() error) error {
		_ = send()
		return send()
	}
	p.Once("reserve", twice)
	r := p.MustReserve(jobOf(100))
	p.Once("reserve", twice)
	require.NoError(t, r.GrowFor(t.Context(), "tokens", 50))
	p.Once("apply", twice)
	require.NoError(t, r.Commit(t.Context()))
	assert.Equal(t, rig.ByLimit{"hourly": 151, "sliding": 151, "budget": 151, "jobs": 0}, p.Taken(rig.Acme))
}

func TestAReservationThatItsCallerNeverSawFreesItsID(t *testing.T) {
	t.Parallel()
	for name, ran := range map[string]bool{"it has run": true, "it comes late": false} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, rig.TokenLimits(1000)...)
			p := g.Start()
			p.MustUseTokens(1, 1)
			for range 10 { // The limiter tries again a few times.
				p.Once("reserve", func(send func() error) error {
					if ran {
						_ = send()
					}
					return io.ErrUnexpectedEOF
				})
			}
			_, err := p.Reserve(t.Context(), jobOf(100).Lease(time.Hour))
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
			p.Disarm()
			late := p.Last("reserve")
			p.DeliverPending()
			late()
			other := g.Start()
			assert.Equal(t, rig.TokensTaken(1), other.Taken(rig.Acme))
			other.MustReserve(jobOf(100))
		})
	}
}

func TestInAnOutageAnIDNeedsFailOpenAndStillCountsOnce(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.AsFailOpen(rig.TokenBudget(1000)), rig.OnlyIf(rig.Projects(9), rediscaps.Has("project")))
	a, b := g.Start(), g.Start()
	open := a.MustReserve(rig.AcmeTokens(7).ID("open"))
	a.SetDown(true)
	b.SetDown(true)
	_, err := a.Reserve(t.Context(), jobOf(1).With("project", "x"))
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, a.Record(t.Context(), rig.AcmeTokens(1)), rediscaps.ErrUnavailable)
	require.NoError(t, open.Commit(t.Context()))
	require.NoError(t, a.Spend(t.Context(), jobOf(300)))
	b.MustReport(b.MustReserve(jobOf(10)), 300)

	for _, p := range []*rig.Process{a, b} {
		p.SetDown(false)
		p.DeliverPending()
	}
	a.AssertBudget(307, 0)
	assertDuplicate(t, b.Spend(t.Context(), jobOf(300)), false)
}

func TestARepeatCompletesTheGlobalStepOfAProcessThatDied(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(1000)))
	dies, p := g.Start(), g.Start()
	dies.MustUseTokens(1, 0) // It loads the scripts, so that the next step is the first to be sent.
	r := dies.MustReserve(jobOf(100))
	require.NoError(t, r.Report("tokens", 40))
	dies.Once("apply", func(send func() error) error {
		defer dies.SetDown(true)
		return send()
	})
	require.NoError(t, r.Commit(t.Context()))

	assertDuplicate(t, p.Spend(t.Context(), jobOf(100)), false)
	p.AssertBudget(40, 0)
	dies.SetDown(false)
	dies.DeliverPending()
	p.AssertBudget(40, 0)
}

func TestANewTryFreesTheGlobalHoldOfAProcessThatDiedCancelling(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(1000)))
	dies, p := g.Start(), g.Start()
	dies.MustUseTokens(1, 0) // It loads the scripts, so that the next step is the first to be sent.
	r := dies.MustReserve(jobOf(100).Lease(time.Hour))
	dies.Once("apply", func(send func() error) error {
		defer dies.SetDown(true)
		return send()
	})
	require.NoError(t, r.Cancel(t.Context()))
	p.AssertBudget(0, 100)

	again := p.MustReserve(jobOf(200))
	p.AssertBudget(0, 200)
	dies.SetDown(false)
	dies.DeliverPending()
	p.AssertBudget(0, 200)
	p.MustReport(again, 30)
	p.AssertBudget(30, 0)
}

func TestLimitersShareIDsOnlyIfTheyShareALimit(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenLimits(1000)...)
	only := func(limit rediscaps.Limit) *rig.Process {
		return g.Start(func(cfg *rediscaps.CountConfig) { cfg.Limits = []rediscaps.Limit{limit} })
	}
	hourly, budget := only(g.Limits[0]), only(g.Limits[2])
	require.NoError(t, hourly.Spend(t.Context(), jobOf(1)))
	require.NoError(t, budget.Spend(t.Context(), jobOf(1)))
	for _, p := range []*rig.Process{hourly, budget, g.Start()} {
		assertDuplicate(t, p.Spend(t.Context(), jobOf(1)), false)
	}
}

func TestAShadowRefusesNoDuplicateAndCountsItOnce(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.AsShadow(rig.TokenBudget(1000))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for range 2 {
			p.MustReport(p.MustReserve(jobOf(10)), 30)
		}
		p.AssertBudget(30, 0)
	})
}

func TestAPurgeErasesATenantsIDs(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(1000)))
	p := g.Start()
	require.NoError(t, p.Spend(t.Context(), jobOf(1)))
	require.NoError(t, rediscaps.PurgeTenant(t.Context(), g.Admin, "shop", "acme"))
	assert.Len(t, g.Keys(), 1, "the Global counter")
	require.NoError(t, p.Spend(t.Context(), jobOf(1)))
}

func TestABadIDLeaseOrTimeIsNamedAndChangesNothing(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenLimits(1000)...)
	p, req := g.Start(), rig.AcmeTokens(1)
	reserve := func(req rediscaps.Request) error {
		_, err := p.Reserve(t.Context(), req)
		return err
	}
	for want, err := range map[string]error{
		"the ID is empty":       p.Spend(t.Context(), req.ID("")),
		"bytes long":            reserve(req.ID(strings.Repeat("x", rediscaps.MaxIDLength+1))),
		"the lease is 0s":       reserve(req.Lease(0)),
		"from 1ms to 30 days":   reserve(req.Lease(31 * 24 * time.Hour)),
		"in the year 1,":        p.Record(t.Context(), req.At(time.Time{})),
		"needs a request with ": p.Refund(t.Context(), req),
	} {
		require.ErrorIs(t, err, rediscaps.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
	assert.Empty(t, g.Keys())
}

func mustFind(t *testing.T, p *rig.Process) *rediscaps.Reservation {
	t.Helper()
	r, err := p.Find(t.Context(), job)
	require.NoError(t, err)
	return r
}

func TestFindEndsALapsedJobThatResumeIsRefused(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		_, err := p.Find(t.Context(), job)
		require.ErrorIs(t, err, rediscaps.ErrNotFound)
		p.MustReserve(jobOf(400).Lease(time.Second))
		g.Advance(2 * time.Second)
		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(601)))
		_, err = p.Resume(t.Context(), job)
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)

		p.MustReport(mustFind(t, p), 50)
		p.AssertBudget(651, 0)
		_, err = p.Find(t.Context(), job)
		assertDuplicate(t, err, false)
	})
}

func TestFindTakesOverOnlyByEnding(t *testing.T) {
	eachLayout(t, func(t *testing.T, _ *rig.Gateway, p *rig.Process) {
		first := p.MustReserve(jobOf(400))
		found := mustFind(t, p)
		require.NoError(t, first.Extend(t.Context()))
		mustResume(t, p)
		require.NoError(t, found.Cancel(t.Context()))
		p.AssertBudget(0, 0)

		require.NoError(t, mustFind(t, p).Cancel(t.Context()))
		p.MustReport(mustFind(t, p), 50)
		assert.Equal(t, rig.TokensTaken(50), p.Taken(rig.Acme))
	})
}

func TestWhatGrowsAfterItsReservationWasDroppedIsFreedAndChargedOnce(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(jobOf(100))
		require.NoError(t, r.Report("tokens", 30))
		require.NoError(t, r.Extend(t.Context()))
		g.Advance(rig.GatewayLease + time.Minute)
		p.RecountAcme()
		require.NoError(t, r.GrowFor(t.Context(), "tokens", 64))
		require.NoError(t, r.Extend(t.Context()))
		p.AssertBudget(30, 64)
		p.MustReport(r, 50)
		p.AssertBudget(50, 0)
	})
}
