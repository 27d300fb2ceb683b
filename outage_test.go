package rediscaps_test

import (
	"context"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/link"
)

func requireRedis(cfg *rediscaps.CountConfig) { cfg.RequireRedis = true }

func TestCounterDecidesWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	s.setPlan("acme", 3)
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)

	p.setDown(true)
	inFlight := p.mustReserve(acme)
	assert.EqualValues(t, 1, p.available(acme))
	p.mustCreate(acme, 1)
	assert.Positive(t, p.mustRefuse(acme).RetryAfter)
	require.NoError(t, inFlight.Cancel(t.Context()))
	p.mustCreate(acme, 1)
	assert.Zero(t, p.mustRefuse(acme).RetryAfter)
	p.mustDelete(acme)
	p.mustCreate(acme, 1)
	assert.NotEmpty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

	p.setDown(false)
	p.mustRefuse(acme) // Redis's count of 1 is not believed.
}

func TestOneProcessStaysWithinTheLimitWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(100))
	p := s.start()
	p.setDown(true)
	created := granted(t, together(1000, func(int) error { return p.create(acme) }))
	require.LessOrEqual(t, created, 100)
	assert.Empty(t, p.events.of(rediscaps.OpCommit, rediscaps.OutcomeOverrun))

	p.mustCreate(acme, 100-created)
	p.mustRefuse(acme)
}

func TestCallersShareOnlyACountThatBeganAfterThem(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	p.setDown(true)
	counting := s.holdCount()
	early := background(t, func() error { return p.create(acme.N(2)) })
	counting.await() // It has read 0.

	s.start().mustCreate(acme, 1)
	late := background(t, func() error { return p.create(acme) })
	eventually(t, "the second caller falls back", func() bool {
		return len(p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback)) == 2
	})
	counting.open()
	require.ErrorIs(t, early(), rediscaps.ErrLimitExceeded)
	require.ErrorIs(t, late(), rediscaps.ErrLimitExceeded)
}

func TestAnIdleProcessTellsRedisWhatItAdmitted(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	cut, other := s.start(), s.start()
	other.mustCreate(acme, 1)
	cut.setDown(true)
	cut.mustCreate(acme, 2)
	require.EqualValues(t, 2, other.available(acme))

	cut.setDown(false)
	eventually(t, "the others recount", func() bool { return other.available(acme) == 0 })
}

func TestAGrantFromAnOutageIsCheckedWhenItCommits(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	p.setDown(true)
	r := p.mustReserve(acme)
	p.setDown(false)
	s.start().mustCreate(acme, 1)

	s.table.Insert(acme)
	require.ErrorIs(t, r.Commit(t.Context()), rediscaps.ErrOverrun)
}

func TestReservationsThatEndInAnOutageAreSettledAfterIt(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	committed, cancelled := p.mustReserve(acme), p.mustReserve(acme)

	p.setDown(true)
	require.ErrorIs(t, committed.Extend(t.Context()), rediscaps.ErrUnavailable)
	s.table.Insert(acme)
	require.NoError(t, committed.Commit(t.Context()))
	require.NoError(t, cancelled.Cancel(t.Context()))

	p.setDown(false)
	assert.EqualValues(t, 2, p.available(acme))
}

func TestAReservationGrowsWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start()
	r := p.mustReserve(acme.N(2))
	p.setDown(true)
	require.NoError(t, r.Grow(t.Context(), 3))
	require.NoError(t, r.Grow(t.Context(), 3))
	require.ErrorIs(t, r.Grow(t.Context(), 5), rediscaps.ErrLimitExceeded)
	p.setDown(false)

	s.table.Insert(acme.N(7))
	require.NoError(t, r.CommitN(t.Context(), 7))
	assert.EqualValues(t, 3, p.available(acme))
}

func TestAnAbandonedGrantFromAnOutageReturns(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(1)).start(func(cfg *rediscaps.CountConfig) { cfg.Lease = 20 * time.Millisecond })
	p.setDown(true)
	r := p.mustReserve(acme)
	eventually(t, "the lease ends", func() bool { return p.available(acme) == 1 })
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
}

func TestWhenNothingCanDecideItFailsClosed(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start()
	p.mustCreate(acme, 1)
	p.setDown(true)
	s.table.SetError(errDatabase)

	_, availableErr := p.Available(t.Context(), acme)
	for _, err := range []error{p.create(acme), availableErr} {
		require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		require.ErrorIs(t, err, errDatabase)
		require.ErrorIs(t, err, errSwitchedOff)
		assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
	}
	assert.EqualValues(t, 1, s.table.Total("acme"))
}

func TestRequireRedisNeverAsksCounterInstead(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start(requireRedis)
	r := p.mustReserve(acme)
	p.setDown(true)

	require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
	s.table.Insert(acme)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)

	unlimited := s.start(requireRedis, withMax(rediscaps.Unlimited))
	unlimited.setDown(true)
	unlimited.mustCreate(acme, 1)
	assert.Equal(t, 1, s.table.Calls())
}

func TestAMisconfiguredClientIsNotWorkedAround(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start()
	replies := []replyError{"WRONGPASS invalid username-password pair", "ERR DB index is out of range"}
	if !onCluster() {
		replies = append(replies, "MOVED 866 127.0.0.1:7000")
	}
	for _, reply := range replies {
		p.once("reserve", func(func() error) error { return reply })
		err := p.create(acme)
		require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		require.ErrorIs(t, err, reply)
	}
	assert.Zero(t, s.table.Calls())
}

func TestACallerWhoGivesUpLeaksNoSlot(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*wire, string) *gate{"before": (*wire).holdBefore, "after": (*wire).holdAfter} {
		t.Run(name+" Redis has granted", func(t *testing.T) {
			s := newShop(t, projects(2))
			p := s.start()
			p.mustCreate(acme, 1)

			sent, rolledBack := hold(p.wire, "reserve"), p.holdAfter("settle")
			ctx, cancel := context.WithCancel(t.Context())
			done := background(t, func() error { return p.Do(ctx, acme, s.table.Create(acme)) })
			sent.await()
			cancel()
			require.ErrorIs(t, done(), context.Canceled)
			sent.open()
			rolledBack.await()

			s.start().mustCreate(acme, 1)
			assert.Equal(t, 1, s.table.Calls(), "a rollback needs no recount")
		})
	}
}

func TestALostReplyLeaksNoSlot(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(3))
	p := s.start()
	p.mustCreate(acme, 1)
	p.once("reserve", func(send func() error) error {
		_ = send()
		return io.ErrUnexpectedEOF
	})
	p.mustCreate(acme, 1)
	eventually(t, "the slot is given back", func() bool { return reservationsIn(s) == 0 })
	assert.EqualValues(t, 1, p.available(acme))
}

func TestABareMiniredisThatStopsIsAnOutage(t *testing.T) {
	t.Parallel()
	mini := miniredis.RunT(t)
	client := redis.NewClient(&redis.Options{Addr: mini.Addr()})
	defer func() { _ = client.Close() }()
	table := capstest.NewTable()
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: []rediscaps.Limit{projects(2)}, Counter: table.Counter})
	require.NoError(t, err)
	create := func() error { return limiter.Do(t.Context(), acme, table.Create(acme)) }

	require.NoError(t, create())
	mini.Close()
	require.NoError(t, create())
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
	require.NoError(t, mini.Restart())
	eventually(t, "Redis is used again", func() bool { return limiter.Refresh(t.Context(), acme) == nil })
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
}

func TestAFullQueueIsUnavailableAndAsksNoCounter(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start(unobserved)
	p.mustCreate(acme, 1)
	calls := s.table.Calls()

	const senders, largestBatch = 8, 1024
	thaw := make(chan struct{})
	defer close(thaw)
	for range senders {
		p.once("reserve", func(func() error) error {
			<-thaw
			return errSwitchedOff
		})
	}

	var crowd sync.WaitGroup
	defer crowd.Wait()
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	results := make(chan error, link.MaxQueue+senders*largestBatch+1)
	for range cap(results) {
		crowd.Go(func() { results <- p.Do(ctx, acme, s.table.Create(acme)) })
	}
	err := <-results
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, link.ErrBusy)
	assert.Equal(t, calls, s.table.Calls())
}

func TestAServerThatRefusesWritesIsAnOutage(t *testing.T) {
	t.Parallel()
	primary := ownServer(t).proc
	require.NoError(t, primary.Freeze()) // So that its replica keeps its own data.

	for name, switches := range map[string][2][]any{
		"full":        {{"CONFIG", "SET", "maxmemory", 1}, {"CONFIG", "SET", "maxmemory", 0}},
		"read-only":   {{"REPLICAOF", "127.0.0.1", primary.Port()}, {"REPLICAOF", "NO", "ONE"}},
		"no replicas": {{"CONFIG", "SET", "min-replicas-to-write", 1}, {"CONFIG", "SET", "min-replicas-to-write", 0}},
	} {
		t.Run(name, func(t *testing.T) {
			s := shopOn(ownServer(t), projects(4))
			p := s.start()
			p.mustCreate(acme, 1)
			r := p.mustReserve(acme)

			require.NoError(t, s.proc.Do(switches[0]...).Err())
			if name == "no replicas" && s.proc.Do("EVAL", "return redis.call('DEL', KEYS[1])", 1, "none").Err() == nil {
				t.Skip("before Redis 7, scripts ignore min-replicas-to-write")
			}
			s.table.Insert(acme)
			require.NoError(t, r.Commit(t.Context()))
			p.mustCreate(acme, 2)
			p.mustRefuse(acme)
			assert.NotEmpty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

			require.NoError(t, s.proc.Do(switches[1]...).Err())
			c := p.counter(acme, "projects")
			assert.Equal(t, []int64{4, 0}, []int64{c.Used, c.Reserved})
		})
	}
}
