package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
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
		"a cap":                     {[]rediscaps.Limit{projects(5)}, true},
		"a cap and a window":        {[]rediscaps.Limit{hourly(5), projects(5)}, true},
		"a window and a global cap": {[]rediscaps.Limit{hourly(5), asGlobal(projects(5))}, true},
		"a window":                  {[]rediscaps.Limit{hourly(5)}, false},
		"a global window":           {[]rediscaps.Limit{asGlobal(hourly(5))}, false},
		"a shadow":                  {[]rediscaps.Limit{asShadow(projects(5))}, false},
		"a window and a shadow":     {[]rediscaps.Limit{hourly(5), asShadow(projects(5))}, false},
		"a window and no limit":     {[]rediscaps.Limit{hourly(5), projects(rediscaps.Unlimited)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
				p := newShop(t, c.limits...).start(outlastingPatience)
				r := p.mustReserve(acme)
				p.holdBefore("settle")
				err := background(t, func() error { return r.Commit(short()) })()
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
	p := newShop(t, projects(5), asGlobal(hourly(5))).start(outlastingPatience)
	p.mustCreate(acme, 1)
	r := p.mustReserve(acme)
	own := p.holdAfter("settle")
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	done := background(t, func() error { return r.Commit(ctx) })
	own.await()
	p.holdBefore("settle")
	own.open()
	require.NoError(t, done())
}

func TestCallsThatCreateNothingReturnNilAtTheirDeadline(t *testing.T) {
	t.Parallel()
	for name, call := range map[string]func(context.Context, *process, *rediscaps.Reservation) error{
		"Cancel":     func(ctx context.Context, _ *process, r *rediscaps.Reservation) error { return r.Cancel(ctx) },
		"CommitN(0)": func(ctx context.Context, _ *process, r *rediscaps.Reservation) error { return r.CommitN(ctx, 0) },
		"CommitFor 0": func(ctx context.Context, _ *process, r *rediscaps.Reservation) error {
			return r.CommitFor(ctx, map[string]int64{"projects": 0})
		},
		"Release": func(ctx context.Context, p *process, _ *rediscaps.Reservation) error { return p.Release(ctx, acme) },
	} {
		t.Run(name, func(t *testing.T) {
			eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
				p := newShop(t, projects(5), hourly(5)).start(outlastingPatience)
				r := p.mustReserve(acme)
				p.holdBefore("settle")
				p.holdBefore("release")
				require.NoError(t, background(t, func() error { return call(short(), p, r) })())
			})
		})
	}
}

func TestACommitGoesOnAfterItsDeadline(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		s := newShop(t, projects(5))
		p := s.start(outlastingPatience)
		r := p.mustReserve(acme)
		s.table.Insert(acme)
		held := p.holdBefore("settle")
		require.ErrorIs(t, background(t, func() error { return r.Commit(short()) })(), rediscaps.ErrOverrun)
		held.open()
		eventually(t, "it is committed", func() bool { return p.counter(acme, "projects").Reserved == 0 })
		assert.EqualValues(t, 4, p.available(acme))
	})
}

func TestACommitDoesNotWaitPastItsDeadlineForARecount(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		s := newShop(t, projects(5))
		r := s.start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour }).mustReserve(acme)
		s.flush()
		s.holdCount()
		require.ErrorIs(t, background(t, func() error { return r.Commit(short()) })(), rediscaps.ErrOverrun)
	})
}

func TestACommitDoesNotWaitForARenewal(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*wire, string) *gate{"unsent": (*wire).holdBefore, "unanswered": (*wire).holdAfter} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(5))
			p := s.start(outlastingPatience)
			require.NoError(t, p.mustReserve(rediscaps.For("other")).Extend(t.Context())) // Redis knows the script now.
			r := p.mustReserve(acme)
			renewal := hold(p.wire, "extend")
			extended := background(t, func() error { return r.Extend(t.Context()) })
			renewal.await()
			s.table.Insert(acme)
			require.NoError(t, background(t, func() error { return r.Commit(t.Context()) })())
			require.NoError(t, extended())
			renewal.open()
			assert.EqualValues(t, 4, p.available(acme))
		})
	}
}

func TestAShortDeadlineStillHearsFromAHealthyRedis(t *testing.T) {
	t.Parallel()
	eachShortDeadline(t, func(t *testing.T, short func() context.Context) {
		p := newShop(t, projects(rediscaps.MaxAmount)).start()
		// A busy machine can use up the grace of any one try.
		eventually(t, "a commit is confirmed", func() bool { return p.mustReserve(acme).Commit(short()) == nil })
	})
}
