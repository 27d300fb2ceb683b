package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestCounterDecidesWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	s.SetPlan("acme", 3)
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)

	p.SetDown(true)
	inFlight := p.MustReserve(rig.Acme)
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	p.MustCreate(rig.Acme, 1)
	assert.Positive(t, p.MustRefuse(rig.Acme).RetryAfter)
	require.NoError(t, inFlight.Cancel(t.Context()))
	p.MustCreate(rig.Acme, 1)
	assert.Zero(t, p.MustRefuse(rig.Acme).RetryAfter)
	p.MustDelete(rig.Acme)
	p.MustCreate(rig.Acme, 1)
	assert.NotEmpty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

	p.SetDown(false)
	p.MustRefuse(rig.Acme) // Redis's count of 1 is not believed.
}

func TestOneProcessStaysWithinTheLimitWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(100))
	p := s.Start()
	p.SetDown(true)
	created := rig.Granted(t, rig.Together(1000, func(int) error { return p.Create(rig.Acme) }))
	require.LessOrEqual(t, created, 100)
	assert.Empty(t, p.Events.Of(rediscaps.OpCommit, rediscaps.OutcomeOverrun))

	p.MustCreate(rig.Acme, 100-created)
	p.MustRefuse(rig.Acme)
}

func TestCallersShareOnlyACountThatBeganAfterThem(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	p.SetDown(true)
	counting := s.HoldCount()
	early := rig.Background(t, func() error { return p.Create(rig.Acme.N(2)) })
	counting.Await() // It has read 0.

	s.Start().MustCreate(rig.Acme, 1)
	late := rig.Background(t, func() error { return p.Create(rig.Acme) })
	rig.Eventually(t, "the second caller falls back", func() bool {
		return len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback)) == 2
	})
	counting.Open()
	require.ErrorIs(t, early(), rediscaps.ErrLimitExceeded)
	require.ErrorIs(t, late(), rediscaps.ErrLimitExceeded)
}

func TestAnIdleProcessTellsRedisWhatItAdmitted(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	cut, other := s.Start(), s.Start()
	other.MustCreate(rig.Acme, 1)
	cut.SetDown(true)
	cut.MustCreate(rig.Acme, 2)
	require.EqualValues(t, 2, other.MustAvailable(rig.Acme))

	cut.SetDown(false)
	rig.Eventually(t, "the others recount", func() bool { return other.MustAvailable(rig.Acme) == 0 })
}

func TestAGrantFromAnOutageIsCheckedWhenItCommits(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	p.SetDown(true)
	r := p.MustReserve(rig.Acme)
	p.SetDown(false)
	s.Start().MustCreate(rig.Acme, 1)

	s.Table.Insert(rig.Acme)
	require.ErrorIs(t, r.Commit(t.Context()), rediscaps.ErrOverrun)
}

func TestReservationsThatEndInAnOutageAreSettledAfterIt(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	committed, cancelled := p.MustReserve(rig.Acme), p.MustReserve(rig.Acme)

	p.SetDown(true)
	require.ErrorIs(t, committed.Extend(t.Context()), rediscaps.ErrUnavailable)
	s.Table.Insert(rig.Acme)
	require.NoError(t, committed.Commit(t.Context()))
	require.NoError(t, cancelled.Cancel(t.Context()))

	p.SetDown(false)
	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme))
}

func TestAReservationGrowsWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start()
	r := p.MustReserve(rig.Acme.N(2))
	p.SetDown(true)
	require.NoError(t, r.Grow(t.Context(), 3))
	require.NoError(t, r.Grow(t.Context(), 3))
	require.ErrorIs(t, r.Grow(t.Context(), 5), rediscaps.ErrLimitExceeded)
	p.SetDown(false)

	s.Table.Insert(rig.Acme.N(7))
	require.NoError(t, r.CommitN(t.Context(), 7))
	assert.EqualValues(t, 3, p.MustAvailable(rig.Acme))
}

func TestAnAbandonedGrantFromAnOutageReturns(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1)).Start(func(cfg *rediscaps.CountConfig) { cfg.Lease = 20 * time.Millisecond })
	p.SetDown(true)
	r := p.MustReserve(rig.Acme)
	rig.Eventually(t, "the lease ends", func() bool { return p.MustAvailable(rig.Acme) == 1 })
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
}

func TestWhenNothingCanDecideItFailsClosed(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	p.SetDown(true)
	s.Table.SetError(rig.ErrDatabase)

	_, availableErr := p.Available(t.Context(), rig.Acme)
	for _, err := range []error{p.Create(rig.Acme), availableErr} {
		require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		require.ErrorIs(t, err, rig.ErrDatabase)
		require.ErrorIs(t, err, rig.ErrSwitchedOff)
		assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
	}
	assert.EqualValues(t, 1, s.Table.Total("acme"))
}

func TestRequireRedisNeverAsksCounterInstead(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start(rig.RequireRedis)
	r := p.MustReserve(rig.Acme)
	p.SetDown(true)

	require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable)
	s.Table.Insert(rig.Acme)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)

	unlimited := s.Start(rig.RequireRedis, rig.WithMax(rediscaps.Unlimited))
	unlimited.SetDown(true)
	unlimited.MustCreate(rig.Acme, 1)
	assert.Equal(t, 1, s.Table.Calls())
}

func TestAMisconfiguredClientIsNotWorkedAround(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start()
	replies := []rig.ReplyError{"WRONGPASS invalid username-password pair", "ERR DB index is out of range"}
	if !rig.OnCluster() {
		replies = append(replies, "MOVED 866 127.0.0.1:7000")
	}
	for _, reply := range replies {
		p.Once("reserve", func(func() error) error { return reply })
		err := p.Create(rig.Acme)
		require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		require.ErrorIs(t, err, reply)
	}
	assert.Zero(t, s.Table.Calls())
}

func TestACallerWhoGivesUpLeaksNoSlot(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*rig.Wire, string) *rig.Gate{"before": (*rig.Wire).HoldBefore, "after": (*rig.Wire).HoldAfter} {
		t.Run(name+" Redis has granted", func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(2))
			p := s.Start()
			p.MustCreate(rig.Acme, 1)

			sent, rolledBack := hold(p.Wire, "reserve"), p.HoldAfter("settle")
			ctx, cancel := context.WithCancel(t.Context())
			done := rig.Background(t, func() error { return p.Do(ctx, rig.Acme, s.Table.Create(rig.Acme)) })
			sent.Await()
			cancel()
			require.ErrorIs(t, done(), context.Canceled)
			sent.Open()
			rolledBack.Await()

			s.Start().MustCreate(rig.Acme, 1)
			assert.Equal(t, 1, s.Table.Calls(), "a rollback needs no recount")
		})
	}
}

func TestALostReplyLeaksNoSlot(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	p.Once("reserve", func(send func() error) error {
		_ = send()
		return io.ErrUnexpectedEOF
	})
	p.MustCreate(rig.Acme, 1)
	rig.Eventually(t, "the slot is given back", func() bool { return rig.ReservationsIn(s) == 0 })
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
}

func TestABareMiniredisThatStopsIsAnOutage(t *testing.T) {
	t.Parallel()
	mini := miniredis.RunT(t)
	client := redis.NewClient(&redis.Options{Addr: mini.Addr()})
	defer func() { _ = client.Close() }()
	table := capstest.NewTable()
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.Projects(2)}, Counter: table.Counter})
	require.NoError(t, err)
	create := func() error { return limiter.Do(t.Context(), rig.Acme, table.Create(rig.Acme)) }

	require.NoError(t, create())
	mini.Close()
	require.NoError(t, create())
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
	require.NoError(t, mini.Restart())
	rig.Eventually(t, "Redis is used again", func() bool { return limiter.Refresh(t.Context(), rig.Acme) == nil })
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
}

func TestAFullQueueIsUnavailableAndAsksNoCounter(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start(rig.Unobserved)
	p.MustCreate(rig.Acme, 1)
	calls := s.Table.Calls()

	const senders, largestBatch = 8, 1024
	thaw := make(chan struct{})
	defer close(thaw)
	for range senders {
		p.Once("reserve", func(func() error) error {
			<-thaw
			return rig.ErrSwitchedOff
		})
	}

	var crowd sync.WaitGroup
	defer crowd.Wait()
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	results := make(chan error, link.MaxQueue+senders*largestBatch+1)
	for range cap(results) {
		crowd.Go(func() { results <- p.Do(ctx, rig.Acme, s.Table.Create(rig.Acme)) })
	}
	err := <-results
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, link.ErrBusy)
	assert.Equal(t, calls, s.Table.Calls())
}

func TestAServerThatRefusesWritesIsAnOutage(t *testing.T) {
	t.Parallel()
	primary := rig.OwnServer(t).Proc
	require.NoError(t, primary.Freeze()) // So that its replica keeps its own data.

	for name, switches := range map[string][2][]any{
		"full":        {{"CONFIG", "SET", "maxmemory", 1}, {"CONFIG", "SET", "maxmemory", 0}},
		"read-only":   {{"REPLICAOF", "127.0.0.1", primary.Port()}, {"REPLICAOF", "NO", "ONE"}},
		"no replicas": {{"CONFIG", "SET", "min-replicas-to-write", 1}, {"CONFIG", "SET", "min-replicas-to-write", 0}},
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.ShopOn(rig.OwnServer(t), rig.Projects(4))
			p := s.Start()
			p.MustCreate(rig.Acme, 1)
			r := p.MustReserve(rig.Acme)

			require.NoError(t, s.Proc.Do(switches[0]...).Err())
			if name == "no replicas" && s.Proc.Do("EVAL", "return redis.call('DEL', KEYS[1])", 1, "none").Err() == nil {
				t.Skip("before Redis 7, scripts ignore min-replicas-to-write")
			}
			s.Table.Insert(rig.Acme)
			require.NoError(t, r.Commit(t.Context()))
			p.MustCreate(rig.Acme, 2)
			p.MustRefuse(rig.Acme)
			assert.NotEmpty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

			require.NoError(t, s.Proc.Do(switches[1]...).Err())
			c := p.CounterOf(rig.Acme, "projects")
			assert.Equal(t, []int64{4, 0}, []int64{c.Used, c.Reserved})
		})
	}
}
