package rediscaps_test

import (
	"context"
	"fmt"
	"net/http"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func withCounter(counter rediscaps.CounterFunc) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Counter = counter }
}

func TestALostCounterIsSeededAgain(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	p.mustCreate(acme, 2)
	s.flush()
	s.flushScripts()
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
}

func TestABrokenCounterMends(t *testing.T) {
	t.Parallel()
	set := func(field, value string) []any { return []any{"HSET", field, value} }
	for _, damage := range [][]any{
		{"SET", "text"}, {"PERSIST"}, {"HDEL", "bound"},
		set("clock", "x"), set("clock", "1"), set("bound", "x"), set("bound", "-5"), set("bound", "nan"), set("bound", "1.5"),
		set("settled", "x"), set("settled", "99"), set("freed", "x"), set("basis", "x"), set("recount", "x"),
		set("serial", "x"), set("serial", "1e30"), set("due", "x"), set("count", "x"), set("overlap", "-1"), set("r:x", "x"),
	} {
		t.Run(fmt.Sprint(damage...), func(t *testing.T) {
			s := newShop(t, projects(4))
			p := s.start()
			p.mustCreate(acme, 1)
			inFlight := p.mustReserve(acme)
			require.NoError(t, s.admin.Do(t.Context(), append([]any{damage[0], s.keys()[0]}, damage[1:]...)...).Err())

			s.table.Insert(acme)
			require.NoError(t, inFlight.Commit(t.Context()))
			p.mustDelete(acme)
			p.mustCreate(acme, 3)
			p.mustRefuse(acme)
			assert.Positive(t, s.admin.PTTL(t.Context(), s.keys()[0]).Val())
			assert.Empty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
		})
	}
}

func TestASweepMendsTheSumOfReservations(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(4))
	p := s.start()
	p.mustCreate(acme, 3)
	require.NoError(t, s.admin.HSet(t.Context(), s.keys()[0], "settled", 0).Err()) // As if all three were in flight.
	s.advance(recheckAfter)
	p.mustRefuse(acme.N(2))
	p.mustCreate(acme, 1)
}

func TestProcessesShareOneRecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	first, second := s.start(), s.start()
	counting := s.holdCount()
	firstDone := background(t, func() error { return first.create(acme) })
	counting.await()

	foundBusy := second.holdAfter("begin")
	secondDone := background(t, func() error { return second.create(acme) })
	foundBusy.await()
	foundBusy.open()
	counting.open()

	require.NoError(t, firstDone())
	require.NoError(t, secondDone())
	assert.Equal(t, 1, s.table.Calls())
}

func TestACancelledCallerDoesNotFailThoseWhoShareItsRecount(t *testing.T) {
	t.Parallel()
	type traceKey struct{}
	s := newShop(t, projects(5))
	counting := newGate(t)
	p := s.start(withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		counting.pass()
		_, hasDeadline := ctx.Deadline()
		assert.True(t, hasDeadline)
		assert.Equal(t, "first", ctx.Value(traceKey{}))
		assert.NoError(t, ctx.Err())
		return s.table.Counter(ctx, key)
	}))

	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), traceKey{}, "first"))
	first := background(t, func() error { return p.Do(ctx, acme, s.table.Create(acme)) })
	counting.await()
	asked := p.holdAfter("reserve")
	second := background(t, func() error { return p.create(acme) })
	asked.await()
	asked.open()

	cancel()
	require.ErrorIs(t, first(), context.Canceled)
	counting.open()
	require.NoError(t, second())
	assert.Equal(t, 1, s.table.Calls())
	assert.EqualValues(t, 4, p.available(acme))
}

func TestACallerAcceptsItsOwnRecountHoweverSlow(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start(withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		s.advance(2 * refreshEvery)
		return s.table.Counter(ctx, key)
	}))
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
	assert.Zero(t, p.available(acme))
	assert.Equal(t, 3, s.table.Calls())
}

func TestWithNoCountAFailingCounterFailsClosed(t *testing.T) {
	t.Parallel()
	for name, counter := range map[string]rediscaps.CounterFunc{
		"on fire":  func(context.Context, rediscaps.Key) (int64, error) { return 0, errDatabase },
		"panicked": func(context.Context, rediscaps.Key) (int64, error) { panic("boom") },
		"ended its goroutine": func(context.Context, rediscaps.Key) (int64, error) {
			runtime.Goexit()
			return 0, nil
		},
		"outlasted CallbackTimeout": func(context.Context, rediscaps.Key) (int64, error) {
			<-t.Context().Done()
			return 0, nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(5))
			p := s.start(withCounter(counter), func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = 300 * time.Millisecond })
			for _, err := range together(20, func(int) error { return p.create(acme) }) {
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
				require.ErrorContains(t, err, name)
				require.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
			}
			s.start().mustCreate(acme, 5) // The lock was released.
		})
	}
}

func TestAnOldCountStaysInForceWhileCounterFails(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	p.mustCreate(acme, 1)
	s.table.SetError(errDatabase)
	s.advance(2 * refreshEvery)

	assert.EqualValues(t, 2, p.available(acme))
	p.mustCreate(acme, 2)
	p.mustRefuse(acme)

	p.mustDelete(acme)
	require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable, "there may be room, so it is no 402")
}

func TestAFailingCounterIsBackedOffFrom(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	s.table.SetError(errDatabase)
	for range 200 {
		require.ErrorIs(t, p.create(acme), errDatabase)
	}
	assert.Less(t, s.table.Calls(), 20)

	s.table.SetError(nil)
	s.advance(recheckAfter)
	p.mustCreate(acme, 1)
}

func TestCallbacksAreBounded(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"after a flush": false, "in an outage": true} {
		t.Run(name, func(t *testing.T) {
			const bound = 3
			var running, excess atomic.Int32
			full := newGate(t)
			s := newShop(t, projects(1))
			p := s.start(withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
				defer running.Add(-1)
				if running.Add(1) > bound {
					excess.Add(1)
				}
				full.pass()
				return s.table.Counter(ctx, key)
			}), func(cfg *rediscaps.CountConfig) { cfg.MaxCallbacks = bound })
			p.setDown(down)

			done := background(t, func() error {
				assert.Equal(t, 50, granted(t, together(50, func(i int) error { return p.create(rediscaps.For(fmt.Sprint(i))) })))
				return nil
			})
			eventually(t, "all have asked", func() bool {
				asked := len(s.keys()) + len(p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
				return asked == 50 && running.Load() >= bound
			})
			full.open()
			require.NoError(t, done())
			assert.Zero(t, excess.Load())
		})
	}
}

func TestACreateThatCommitsDuringARecountCausesNoRefusal(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start()
	upload := p.mustReserve(acme.N(6))
	s.table.Insert(acme.N(6))
	require.NoError(t, p.Reset(t.Context(), p.counter(acme, "projects").Key))

	counting := s.holdCount()
	small := background(t, func() error { return p.create(acme) })
	counting.await()
	require.NoError(t, upload.Commit(t.Context()))
	counting.open()
	require.NoError(t, small())
}

func TestACounterThatHangsAgainHoldsUpNobodyWithAnOldCount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start(func(cfg *rediscaps.CountConfig) { cfg.Timeout, cfg.CallbackTimeout = 2*time.Second, time.Hour })
	p.mustCreate(acme, 1)
	s.advance(refreshEvery)
	s.table.SetError(errDatabase)
	p.mustCreate(acme, 1)

	hung := s.holdCount()
	done := background(t, func() error { return p.create(acme) })
	hung.await()
	require.NoError(t, done())
}
