package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestALostCounterIsSeededAgain(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 2)
	s.Flush()
	s.FlushScripts()
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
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
			s := rig.NewShop(t, rig.Projects(4))
			p := s.Start()
			p.MustCreate(rig.Acme, 1)
			inFlight := p.MustReserve(rig.Acme)
			require.NoError(t, s.Admin.Do(t.Context(), append([]any{damage[0], s.Keys()[0]}, damage[1:]...)...).Err())

			s.Table.Insert(rig.Acme)
			require.NoError(t, inFlight.Commit(t.Context()))
			p.MustDelete(rig.Acme)
			p.MustCreate(rig.Acme, 3)
			p.MustRefuse(rig.Acme)
			assert.Positive(t, s.Admin.PTTL(t.Context(), s.Keys()[0]).Val())
			assert.Empty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
		})
	}
}

func TestASweepMendsTheSumOfReservations(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(4))
	p := s.Start()
	p.MustCreate(rig.Acme, 3)
	require.NoError(t, s.Admin.HSet(t.Context(), s.Keys()[0], "settled", 0).Err()) // As if all three were in flight.
	s.Advance(rig.RecheckAfter)
	p.MustRefuse(rig.Acme.N(2))
	p.MustCreate(rig.Acme, 1)
}

func TestProcessesShareOneRecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	first, second := s.Start(), s.Start()
	counting := s.HoldCount()
	firstDone := rig.Background(t, func() error { return first.Create(rig.Acme) })
	counting.Await()

	foundBusy := second.HoldAfter("begin")
	secondDone := rig.Background(t, func() error { return second.Create(rig.Acme) })
	foundBusy.Await()
	foundBusy.Open()
	counting.Open()

	require.NoError(t, firstDone())
	require.NoError(t, secondDone())
	assert.Equal(t, 1, s.Table.Calls())
}

func TestACancelledCallerDoesNotFailThoseWhoShareItsRecount(t *testing.T) {
	t.Parallel()
	type traceKey struct{}
	s := rig.NewShop(t, rig.Projects(5))
	counting := rig.NewGate(t)
	p := s.Start(rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		counting.Pass()
		_, hasDeadline := ctx.Deadline()
		assert.True(t, hasDeadline)
		assert.Equal(t, "first", ctx.Value(traceKey{}))
		assert.NoError(t, ctx.Err())
		return s.Table.Counter(ctx, key)
	}))

	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), traceKey{}, "first"))
	first := rig.Background(t, func() error { return p.Do(ctx, rig.Acme, s.Table.Create(rig.Acme)) })
	counting.Await()
	asked := p.HoldAfter("reserve")
	second := rig.Background(t, func() error { return p.Create(rig.Acme) })
	asked.Await()
	asked.Open()

	cancel()
	require.ErrorIs(t, first(), context.Canceled)
	counting.Open()
	require.NoError(t, second())
	assert.Equal(t, 1, s.Table.Calls())
	assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
}

func TestACallerAcceptsItsOwnRecountHoweverSlow(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start(rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		s.Advance(2 * rig.RefreshEvery)
		return s.Table.Counter(ctx, key)
	}))
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
	assert.Zero(t, p.MustAvailable(rig.Acme))
	assert.Equal(t, 3, s.Table.Calls())
}

func TestWithNoCountAFailingCounterFailsClosed(t *testing.T) {
	t.Parallel()
	for name, counter := range map[string]rediscaps.CounterFunc{
		"on fire":  func(context.Context, rediscaps.Key) (int64, error) { return 0, rig.ErrDatabase },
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
			s := rig.NewShop(t, rig.Projects(5))
			p := s.Start(rig.WithCounter(counter), func(cfg *rediscaps.CountConfig) {
				if name == "outlasted CallbackTimeout" {
					cfg.CallbackTimeout = 300 * time.Millisecond
				}
			})
			for _, err := range rig.Together(20, func(int) error { return p.Create(rig.Acme) }) {
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
				require.ErrorContains(t, err, name)
				require.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
			}
			s.Start().MustCreate(rig.Acme, 5) // The lock was released.
		})
	}
}

func TestAnOldCountStaysInForceWhileCounterFails(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	s.Table.SetError(rig.ErrDatabase)
	s.Advance(2 * rig.RefreshEvery)

	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme))
	p.MustCreate(rig.Acme, 2)
	p.MustRefuse(rig.Acme)

	p.MustDelete(rig.Acme)
	require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable, "there may be room, so it is no 402")
}

func TestAFailingCounterIsBackedOffFrom(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	s.Table.SetError(rig.ErrDatabase)
	for range 200 {
		require.ErrorIs(t, p.Create(rig.Acme), rig.ErrDatabase)
	}
	assert.Less(t, s.Table.Calls(), 20)

	s.Table.SetError(nil)
	s.Advance(rig.RecheckAfter)
	p.MustCreate(rig.Acme, 1)
}

func TestCallbacksAreBounded(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"after a flush": false, "in an outage": true} {
		t.Run(name, func(t *testing.T) {
			const bound = 3
			var running, excess atomic.Int32
			full := rig.NewGate(t)
			s := rig.NewShop(t, rig.Projects(1))
			p := s.Start(rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
				defer running.Add(-1)
				if running.Add(1) > bound {
					excess.Add(1)
				}
				full.Pass()
				return s.Table.Counter(ctx, key)
			}), func(cfg *rediscaps.CountConfig) { cfg.MaxCallbacks = bound })
			p.SetDown(down)

			done := rig.Background(t, func() error {
				assert.Equal(t, 50, rig.Granted(t, rig.Together(50, func(i int) error { return p.Create(rediscaps.For(fmt.Sprint(i))) })))
				return nil
			})
			rig.Eventually(t, "all have asked", func() bool {
				asked := len(s.Keys()) + len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
				return asked == 50 && running.Load() >= bound
			})
			full.Open()
			require.NoError(t, done())
			assert.Zero(t, excess.Load())
		})
	}
}

func TestACreateThatCommitsDuringARecountCausesNoRefusal(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start()
	upload := p.MustReserve(rig.Acme.N(6))
	s.Table.Insert(rig.Acme.N(6))
	require.NoError(t, p.Reset(t.Context(), p.CounterOf(rig.Acme, "projects").Key))

	counting := s.HoldCount()
	small := rig.Background(t, func() error { return p.Create(rig.Acme) })
	counting.Await()
	require.NoError(t, upload.Commit(t.Context()))
	counting.Open()
	require.NoError(t, small())
}

func TestACounterThatHangsAgainHoldsUpNobodyWithAnOldCount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start(func(cfg *rediscaps.CountConfig) { cfg.Timeout, cfg.CallbackTimeout = 2*time.Second, time.Hour })
	p.MustCreate(rig.Acme, 1)
	s.Advance(rig.RefreshEvery)
	s.Table.SetError(rig.ErrDatabase)
	p.MustCreate(rig.Acme, 1)

	hung := s.HoldCount()
	done := rig.Background(t, func() error { return p.Create(rig.Acme) })
	hung.Await()
	require.NoError(t, done())
}
