package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// eachShortDeadline runs f with a way to make a context whose deadline is near or has passed.
func eachShortDeadline(t *testing.T, f func(t *testing.T, short func() context.Context)) {
	for name, left := range map[string]time.Duration{"near": 10 * time.Millisecond, "passed": -time.Second} {
		t.Run(name, func(t *testing.T) {
			f(t, func() context.Context {
				ctx, cancel := context.WithTimeout(t.Context(), left)
				t.Cleanup(cancel)
				return ctx
			})
		})
	}
}

// outlastingPatience makes a test fail if a call waits out Timeout.
func outlastingPatience(cfg *rediscaps.CountConfig) { cfg.Timeout = time.Hour }

func TestALateCommitIsAnOverrunOnlyIfAnEnforcedCapIsUnconfirmed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limits  []rediscaps.Limit
		overrun bool
	}{
		"a cap":                     {[]rediscaps.Limit{rig.Projects(5)}, true},
		"a cap and a window":        {[]rediscaps.Limit{rig.Hourly(5), rig.Projects(5)}, true},
		"a window and a global cap": {[]rediscaps.Limit{rig.Hourly(5), rig.AsGlobal(rig.Projects(5))}, true},
		"a window":                  {[]rediscaps.Limit{rig.Hourly(5)}, false},
		"a global window":           {[]rediscaps.Limit{rig.AsGlobal(rig.Hourly(5))}, false},
		"a shadow":                  {[]rediscaps.Limit{rig.AsShadow(rig.Projects(5))}, false},
		"a window and a shadow":     {[]rediscaps.Limit{rig.Hourly(5), rig.AsShadow(rig.Projects(5))}, false},
		"a window and no limit":     {[]rediscaps.Limit{rig.Hourly(5), rig.Projects(rediscaps.Unlimited)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
				p := rig.NewShop(t, c.limits...).Start(outlastingPatience)
				r := p.MustReserve(rig.Acme)
				p.HoldBefore("settle")
				err := rig.Background(t, func() error { return r.Commit(short()) })()
				if !c.overrun {
					require.NoError(t, err)
					return
				}
				require.ErrorIs(t, err, rediscaps.ErrOverrun)
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
			})
		})
	}
}

func TestALateCommitIsNoOverrunOnceItsCapsAreConfirmed(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5), rig.AsGlobal(rig.Hourly(5))).Start(outlastingPatience)
	p.MustCreate(rig.Acme, 1)
	r := p.MustReserve(rig.Acme)
	own := p.HoldAfter("settle")
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second) // The first step must end within it.
	defer cancel()
	done := rig.Background(t, func() error { return r.Commit(ctx) })
	own.Await()
	p.HoldBefore("settle")
	own.Open()
	require.NoError(t, done())
}

func TestCallsThatCreateNothingReturnNilAtTheirDeadline(t *testing.T) {
	t.Parallel()
	for name, call := range map[string]func(context.Context, *rig.Process, *rediscaps.Reservation) error{
		"Cancel":     func(ctx context.Context, _ *rig.Process, r *rediscaps.Reservation) error { return r.Cancel(ctx) },
		"CommitN(0)": func(ctx context.Context, _ *rig.Process, r *rediscaps.Reservation) error { return r.CommitN(ctx, 0) },
		"CommitFor 0": func(ctx context.Context, _ *rig.Process, r *rediscaps.Reservation) error {
			return r.CommitFor(ctx, map[string]int64{"projects": 0})
		},
		"Release": func(ctx context.Context, p *rig.Process, _ *rediscaps.Reservation) error {
			return p.Release(ctx, rig.Acme)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
				p := rig.NewShop(t, rig.Projects(5), rig.Hourly(5)).Start(outlastingPatience)
				r := p.MustReserve(rig.Acme)
				p.HoldBefore("settle")
				p.HoldBefore("release")
				require.NoError(t, rig.Background(t, func() error { return call(short(), p, r) })())
			})
		})
	}
}

func TestACommitGoesOnAfterItsDeadline(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		s := rig.NewShop(t, rig.Projects(5))
		p := s.Start(outlastingPatience)
		r := p.MustReserve(rig.Acme)
		s.Table.Insert(rig.Acme)
		held := p.HoldBefore("settle")
		require.ErrorIs(t, rig.Background(t, func() error { return r.Commit(short()) })(), rediscaps.ErrOverrun)
		held.Open()
		rig.Eventually(t, "it is committed", func() bool { return p.CounterOf(rig.Acme, "projects").Reserved == 0 })
		assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
	})
}

func TestACommitDoesNotWaitPastItsDeadlineForARecount(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		s := rig.NewShop(t, rig.Projects(5))
		r := s.Start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour }).MustReserve(rig.Acme)
		s.Flush()
		s.HoldCount()
		require.ErrorIs(t, rig.Background(t, func() error { return r.Commit(short()) })(), rediscaps.ErrOverrun)
	})
}

func TestACommitDoesNotWaitForARenewal(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*rig.Wire, string) *rig.Gate{"unsent": (*rig.Wire).HoldBefore, "unanswered": (*rig.Wire).HoldAfter} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(5))
			p := s.Start(outlastingPatience)
			require.NoError(t, p.MustReserve(rediscaps.For("other")).Extend(t.Context())) // Redis knows the script now.
			r := p.MustReserve(rig.Acme)
			renewal := hold(p.Wire, "extend")
			extended := rig.Background(t, func() error { return r.Extend(t.Context()) })
			renewal.Await()
			s.Table.Insert(rig.Acme)
			require.NoError(t, rig.Background(t, func() error { return r.Commit(t.Context()) })())
			require.NoError(t, extended())
			renewal.Open()
			assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
		})
	}
}

func TestAShortDeadlineStillHearsFromAHealthyRedis(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		p := rig.NewShop(t, rig.Projects(rediscaps.MaxAmount)).Start()
		// A busy machine can use up the grace of any one try.
		rig.Eventually(t, "a commit is confirmed", func() bool { return p.MustReserve(rig.Acme).Commit(short()) == nil })
	})
}

// startReadingBack starts a process whose observer reads acme's counters when it is
// told of op, as one that sends a warning would. The channel gets each result.
func startReadingBack(s *rig.Shop, op rediscaps.Op, option func(*rediscaps.CountConfig)) (p *rig.Process, read <-chan error) {
	results := make(chan error, 1)
	p = s.Start(option, func(cfg *rediscaps.CountConfig) {
		cfg.Observer = func(_ context.Context, e rediscaps.Event) {
			if e.Op == op {
				_, err := p.Counters(s.T.Context(), rig.Acme)
				results <- err
			}
		}
	})
	return p, results
}

func TestAnObserverMayCallTheLimiterAboutALateSettlement(t *testing.T) {
	t.Parallel()
	budget := rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 10, Period: rediscaps.Month}
	p, read := startReadingBack(rig.NewShop(t, budget), rediscaps.OpSettle, func(cfg *rediscaps.CountConfig) { cfg.Lease = time.Hour })
	r := p.MustReserve(rig.Acme)
	p.SetDown(true)
	require.NoError(t, r.Commit(t.Context()))
	p.SetDown(false)
	require.NoError(t, rig.Receive(t, read))
}
