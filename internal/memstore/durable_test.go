package memstore_test

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"maps"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/rig"
	"github.com/rediscaps/rediscaps/internal/store"
	"github.com/rediscaps/rediscaps/internal/storetest"
)

var errFull = errors.New("the disk is full")

// journal is a rediscaps.Journal in memory.
type journal struct {
	mu      sync.Mutex
	values  map[string][]byte
	writes  int
	failure error
	gate    chan error // if set, each write waits for its result
}

func newJournal() *journal { return &journal{values: make(map[string][]byte)} }

// copy is what a process that starts now would find.
func (j *journal) copy() *journal {
	j.mu.Lock()
	defer j.mu.Unlock()
	return &journal{values: maps.Clone(j.values)}
}

func (j *journal) failWith(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = err
}

func (j *journal) Load(prefix string, each func(string, []byte) error) error {
	for key, value := range j.copy().values {
		if strings.HasPrefix(key, prefix) {
			if err := each(key, value); err != nil {
				return err
			}
		}
	}
	return nil
}

func (j *journal) Write(changes map[string][]byte) error {
	if j.gate != nil {
		if err := <-j.gate; err != nil {
			return err
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.writes++; j.failure != nil {
		return j.failure
	}
	maps.Copy(j.values, changes)
	maps.DeleteFunc(j.values, func(_ string, value []byte) bool { return value == nil })
	return nil
}

// stepwise is a store that gets another for each step, and repeats a step that was not written.
type stepwise struct{ next func() store.Store }

func repeat[T any](s stepwise, step func(store.Store) (T, error)) (T, error) {
	for {
		if result, err := step(s.next()); !errors.Is(err, errFull) {
			return result, err
		}
	}
}

func (stepwise) Prepare(*store.Rule) {}

func (s stepwise) Take(ctx context.Context, step store.Step) (bool, error) {
	return repeat(s, func(s store.Store) (bool, error) { return s.Take(ctx, step) })
}

func (s stepwise) Apply(ctx context.Context, step store.Step) error {
	_, err := repeat(s, func(s store.Store) (bool, error) { return true, s.Apply(ctx, step) })
	return err
}

func (s stepwise) Read(ctx context.Context, step store.Step) error { return s.next().Read(ctx, step) }

func (s stepwise) Lock(ctx context.Context, c store.Counter, attempt store.LockAttempt) (store.Lock, error) {
	return repeat(s, func(s store.Store) (store.Lock, error) { return s.Lock(ctx, c, attempt) })
}

func (s stepwise) Finish(ctx context.Context, c store.Counter, serial int64, found store.Findings) (store.Stored, error) {
	return repeat(s, func(s store.Store) (store.Stored, error) { return s.Finish(ctx, c, serial, found) })
}

func (s stepwise) Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error] {
	return s.next().Scan(ctx, prefix, infix)
}

func restartedAtEachStep(t *testing.T, clock *storetest.Clock) store.Store {
	j := newJournal()
	return stepwise{func() store.Store {
		j = j.copy()
		began := clock.Elapsed()
		d, err := memstore.Load(j, clock.Wall, func() time.Duration { return clock.Elapsed() - began })
		require.NoError(t, err)
		return d
	}}
}

func failingTwiceInThreeSteps(t *testing.T, clock *storetest.Clock) store.Store {
	j, steps := newJournal(), 0
	d, err := memstore.Load(j, clock.Wall, clock.Elapsed)
	require.NoError(t, err)
	return stepwise{func() store.Store {
		steps++
		j.failWith([]error{nil, errFull, errFull}[steps%3])
		return d
	}}
}

func TestARestartOrAFailedWriteBetweenStepsChangesNoAnswer(t *testing.T) {
	plain := func(_ *testing.T, clock *storetest.Clock) store.Store {
		return memstore.NewWithClock(clock.Wall, clock.Elapsed)
	}
	for name, open := range map[string]storetest.Open{"restart": restartedAtEachStep, "failed write": failingTwiceInThreeSteps} {
		t.Run(name, func(t *testing.T) {
			storetest.Run(t, open)
			storetest.Compare(t, plain, open, 200)
		})
	}
}

var (
	acme       = rediscaps.For("acme")
	hourly     = rediscaps.Limit{Name: "hourly", Max: 100, Window: time.Hour}
	monthly    = rediscaps.Limit{Name: "monthly", Max: 100, Period: rediscaps.Month}
	concurrent = rediscaps.Limit{Name: "running", Max: 100, Concurrent: true}
	capped     = rediscaps.Limit{Name: "projects", Max: 100}
)

func limiterOn(t *testing.T, j rediscaps.Journal, limits ...rediscaps.Limit) *rediscaps.CountLimiter {
	t.Helper()
	for i := range limits {
		limits[i].Namespace = "shop"
	}
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: limits, Journal: j, Counter: func(context.Context, rediscaps.Key) (int64, error) { return 0, nil },
	})
	require.NoError(t, err)
	return limiter
}

func available(t *testing.T, limiter *rediscaps.CountLimiter) int64 {
	t.Helper()
	n, err := limiter.Available(t.Context(), acme)
	require.NoError(t, err)
	return n
}

func TestTimeGoesOnWhileTheProcessIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		time.Sleep(5 * time.Minute)
		require.NoError(t, limiterOn(t, j, hourly).Spend(t.Context(), acme.N(100)))
		j = j.copy()
		time.Sleep(40 * time.Minute)
		refusal, ok := errors.AsType[*rediscaps.LimitError](limiterOn(t, j.copy(), hourly).Spend(t.Context(), acme))
		require.True(t, ok)
		assert.Equal(t, 20*time.Minute, refusal.RetryAfter)
		time.Sleep(20 * time.Minute)
		assert.EqualValues(t, 100, available(t, limiterOn(t, j, hourly)))
		assert.Len(t, j.values, 1, "only the header is left")
	})
}

func TestAClockThatWasSetBackNeitherEndsNorProlongsAWindow(t *testing.T) {
	j := newJournal()
	require.NoError(t, limiterOn(t, j, hourly).Spend(t.Context(), acme.N(100)))
	synctest.Test(t, func(t *testing.T) { // It is the year 2000.
		limiter := limiterOn(t, j.copy(), hourly)
		assert.Zero(t, available(t, limiter))
		time.Sleep(time.Hour)
		assert.EqualValues(t, 100, available(t, limiter))
	})
}

func TestCapsAreRecountedAfterARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		limiter := limiterOn(t, j, capped)
		require.NoError(t, limiter.Do(t.Context(), acme.N(30), func(context.Context) error { return nil }))
		_, err := limiter.Reserve(t.Context(), acme.N(5))
		require.NoError(t, err)
		assert.EqualValues(t, 95, available(t, limiterOn(t, j.copy(), capped)), "the table has no row, and 5 are reserved")
	})
}

func TestWorkThatWasRunningKeepsItsSlotsForItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, killed := newJournal(), newJournal()
		require.NoError(t, limiterOn(t, j, concurrent).Do(t.Context(), acme.N(30), func(context.Context) error {
			time.Sleep(10 * time.Minute)
			killed = j.copy()
			return nil
		}))
		assert.EqualValues(t, 100, available(t, limiterOn(t, j.copy(), concurrent)), "its end is durable")
		limiter := limiterOn(t, killed, concurrent)
		assert.EqualValues(t, 70, available(t, limiter))
		time.Sleep(30 * time.Second)
		assert.EqualValues(t, 100, available(t, limiter))
	})
}

func TestAnIDOutlastsRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, j, job := t.Context(), newJournal(), acme.ID("job")
		restart := func() *rediscaps.CountLimiter {
			j = j.copy()
			time.Sleep(time.Minute)
			return limiterOn(t, j, hourly, monthly)
		}
		_, err := restart().Reserve(ctx, job.N(40).Lease(time.Hour))
		require.NoError(t, err)
		held, err := restart().Resume(ctx, job)
		require.NoError(t, err)
		require.NoError(t, held.Commit(ctx))
		require.ErrorIs(t, restart().Spend(ctx, job), rediscaps.ErrDuplicate)
		assert.EqualValues(t, 60, available(t, restart()))
		require.NoError(t, restart().Refund(ctx, job))
		assert.EqualValues(t, 100, available(t, restart()))
	})
}

func TestWhatACreditHasGivenOutlastsRestartsAndIdleMonths(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, bought := newJournal(), []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: time.Now()}}
		restart := func(after time.Duration) *rediscaps.CountLimiter {
			j = j.copy()
			time.Sleep(after)
			limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
				Limits: []rediscaps.Limit{{Namespace: "shop", Name: "monthly", Max: 100, Period: rediscaps.Month}}, Journal: j,
				CreditFunc: func(context.Context, rediscaps.Key) ([]rediscaps.Credit, error) { return bought, nil },
			})
			require.NoError(t, err)
			return limiter
		}
		require.NoError(t, restart(0).Spend(t.Context(), acme.N(130)))
		assert.EqualValues(t, 20, available(t, restart(time.Hour)))
		assert.EqualValues(t, 120, available(t, restart(65*24*time.Hour)))
	})
}

func TestCallsWaitForTheirWriteAndShareTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		j.gate = make(chan error)
		limiter, results := limiterOn(t, j, hourly), make(chan error, 64)
		for range 64 {
			go func() { results <- limiter.Spend(t.Context(), acme) }()
			synctest.Wait()
		}
		for _, done := range []int{0, 1} {
			assert.Len(t, results, done)
			j.gate <- nil
			synctest.Wait()
		}
		assert.Len(t, results, 64)
		assert.EqualValues(t, 36, available(t, limiterOn(t, j.copy(), hourly)))
		require.ErrorIs(t, limiter.Spend(t.Context(), acme.N(37)), rediscaps.ErrLimitExceeded)
		assert.Equal(t, 2, j.writes, "a refusal writes nothing")
	})
}

func TestAFailedWriteFailsTheCallsThatBuiltOnIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		limiter, results := limiterOn(t, j, hourly), make(chan error)
		require.NoError(t, limiter.Spend(t.Context(), acme))
		j.gate = make(chan error)
		// The second is a repeat, which would be told that the first has been charged.
		for _, req := range []rediscaps.Request{acme.ID("row").N(10), acme.ID("row").N(10), acme.N(20)} {
			go func() { results <- limiter.Record(t.Context(), req) }()
			synctest.Wait()
		}
		j.gate <- errFull
		for range 3 {
			require.ErrorIs(t, <-results, rediscaps.ErrUnavailable)
		}
		close(j.gate)
		assert.EqualValues(t, 99, available(t, limiter))
		require.NoError(t, limiter.Record(t.Context(), acme.ID("row").N(10)))
		assert.EqualValues(t, 89, available(t, limiterOn(t, j.copy(), hourly)))
	})
}

func TestAFailedWriteAdmitsAndChargesNobody(t *testing.T) {
	failOpen := hourly
	failOpen.FailOpen = true
	for _, limit := range []rediscaps.Limit{failOpen, monthly, concurrent, capped} {
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			limiter := limiterOn(t, j, limit)
			assert.EqualValues(t, 100, available(t, limiter))
			j.failWith(errFull)
			for _, req := range []rediscaps.Request{acme, acme.ID("job"), rediscaps.For("new")} {
				err := limiter.Do(t.Context(), req, func(context.Context) error { return errors.New("it ran") })
				require.ErrorIs(t, err, rediscaps.ErrUnavailable, limit.Name)
				require.ErrorIs(t, err, errFull)
			}
			j.failWith(nil)
			assert.EqualValues(t, 100, available(t, limiter), limit.Name)
			require.NoError(t, limiter.Do(t.Context(), acme.ID("job"), func(context.Context) error { return nil }))
		})
	}
}

func TestAnEndThatIsNotWrittenSaysSoAndCountsOnceLater(t *testing.T) {
	for _, req := range []rediscaps.Request{acme, acme.ID("job")} {
		for want, end := range map[int64]func(*rediscaps.Reservation, context.Context) error{
			60: (*rediscaps.Reservation).Commit, 100: (*rediscaps.Reservation).Cancel,
		} {
			synctest.Test(t, func(t *testing.T) {
				j := newJournal()
				limiter := limiterOn(t, j, monthly)
				held, err := limiter.Reserve(t.Context(), req.N(40))
				require.NoError(t, err)
				j.failWith(errFull)
				require.ErrorIs(t, end(held, t.Context()), rediscaps.ErrUnavailable)
				time.Sleep(10 * time.Second)
				require.ErrorIs(t, limiter.Drain(t.Context()), errFull)
				j.failWith(nil)
				time.Sleep(10 * time.Second)
				counters, err := limiterOn(t, j.copy(), monthly).Counters(t.Context(), acme)
				require.NoError(t, err)
				assert.Equal(t, []int64{100 - want, 0}, []int64{counters[0].Used, counters[0].Reserved})
			})
		}
	}
}

func TestACommitThatOutlastsItsDeadlineIsNotAcknowledged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		held, err := limiterOn(t, j, monthly).Reserve(t.Context(), acme.ID("job"))
		require.NoError(t, err)
		j.gate = make(chan error)
		defer close(j.gate)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, held.Commit(ctx), rediscaps.ErrUnavailable)
	})
}

func TestNothingIsRetriedOnAClosedJournal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		held, err := limiterOn(t, j, monthly).Reserve(t.Context(), acme)
		require.NoError(t, err)
		j.failWith(fs.ErrClosed)
		require.ErrorIs(t, held.Commit(t.Context()), rediscaps.ErrUnavailable)
		time.Sleep(10 * time.Second)
		j.failWith(nil)
		before := j.copy().values
		time.Sleep(10 * time.Second)
		assert.Equal(t, before, j.copy().values)
	})
}

func TestExpiredStateLeavesTheJournalAlsoAfterAFailedWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		require.NoError(t, limiterOn(t, j, hourly).Spend(t.Context(), acme.ID("job")))
		j.failWith(errFull)
		time.Sleep(2 * time.Hour)
		assert.Len(t, j.copy().values, 3)
		j.failWith(nil)
		time.Sleep(2 * time.Minute)
		assert.Len(t, j.copy().values, 2)
		time.Sleep(24 * time.Hour)
		assert.Len(t, j.copy().values, 1, "only the header is left")
	})
}

func TestLimitersOnOneJournalShareItsCounters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		first := limiterOn(t, j, hourly)
		require.NoError(t, first.Spend(t.Context(), acme))
		second := limiterOn(t, j, hourly)
		time.Sleep(time.Hour)
		require.NoError(t, first.Spend(t.Context(), acme.N(10)))
		require.NoError(t, second.Spend(t.Context(), acme.N(20)))
		time.Sleep(10 * time.Minute)
		assert.EqualValues(t, 70, available(t, limiterOn(t, j.copy(), hourly)))
	})
}

func TestAPurgeIsDurableOrUndone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		limiter := limiterOn(t, j, hourly, monthly)
		require.NoError(t, limiter.Spend(t.Context(), acme.ID("job")))
		j.failWith(errFull)
		require.ErrorIs(t, limiter.PurgeTenant(t.Context(), "acme"), rediscaps.ErrUnavailable)
		j.failWith(nil)
		require.NoError(t, limiter.PurgeTenant(t.Context(), "acme"))
		assert.Len(t, j.copy().values, 1, "only the header is left")
	})
}

func TestAJournalThatCannotBeReadIsLeftAsItIs(t *testing.T) {
	good := newJournal()
	require.NoError(t, limiterOn(t, good, hourly).Spend(t.Context(), acme))
	for _, c := range []struct {
		key   string
		value []byte
		says  string
	}{
		{"rc:header", []byte{2, 4}, "a later version"},
		{"rc:header", nil, "damaged"},
		{"rc1:{shop:acme}:c:other", []byte{40, 1}, "damaged"},
	} {
		j := good.copy()
		require.NoError(t, j.Write(map[string][]byte{c.key: c.value}))
		_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{{Namespace: "shop", Name: "a", Window: time.Hour}}, Journal: j})
		require.ErrorContains(t, err, c.says)
		assert.Equal(t, 1, j.writes)
	}
}

func TestTheRecountThatARefundHasMadeDueOutlastsARestart(t *testing.T) {
	rig.OnLocalStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		var (
			p         *rig.Process
			inTable   int64
			afterRead = func() {}
		)
		start := func(j *journal) {
			p = g.Start(func(cfg *rediscaps.CountConfig) {
				cfg.Journal, cfg.SpentFunc = j, func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
					defer afterRead()
					return inTable, nil
				}
			})
		}
		j, job := newJournal(), rig.AcmeTokens(100).ID("job")
		start(j)
		require.NoError(t, p.Spend(t.Context(), job))
		inTable, afterRead = 100, sync.OnceFunc(func() {
			inTable = 0
			assert.NoError(t, p.Refund(t.Context(), job))
		})
		p.RecountAcme()

		start(j.copy())
		p.AssertBudget(0, 0)
	})
}
