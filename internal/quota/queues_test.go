package quota

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

var sharedSlots = &store.Rule{Kind: store.Concurrent, Global: true}

// distantCounter is a Global counter with a queue, a round trip away. It needs synctest.
type distantCounter struct {
	queues    queues
	roundTrip time.Duration

	mu      sync.Mutex
	room    int64
	answer  func(p *store.Part) error // if set, in place of the counter's own
	asks    int
	granted []int
	longest time.Duration // that a request has taken
	all     sync.WaitGroup
}

func (c *distantCounter) change(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

// arrive starts request i, for a tenant of its own.
func (c *distantCounter) arrive(ctx context.Context, i int) {
	tenant, start := strconv.Itoa(i), time.Now()
	parts := []store.Part{{Counter: store.Counter{Rule: new(store.Rule), Tenant: tenant}}, {Counter: store.Counter{Rule: sharedSlots}, Amount: 1}}
	c.all.Go(func() {
		_ = c.queues.wait(ctx, parts, time.Hour, func(*waiter) error { return c.ask(&parts[1], i) })
		c.change(func() { c.longest = max(c.longest, time.Since(start)) })
	})
	synctest.Wait()
}

func (c *distantCounter) ask(p *store.Part, i int) error {
	time.Sleep(c.roundTrip / 2)
	defer time.Sleep(c.roundTrip / 2)
	c.mu.Lock()
	defer c.mu.Unlock()
	const limit = 1 << 20
	switch c.asks++; {
	case c.answer != nil:
		return c.answer(p)
	case c.room == 0:
		return &store.Refusal{Part: store.Part{Counter: p.Counter, Amount: p.Amount, Usage: store.Usage{Max: limit, Reserved: limit}}, RetryAfter: time.Second, InFlight: true}
	}
	c.room, c.granted = c.room-1, append(c.granted, i)
	p.Usage = store.Usage{Max: limit, Reserved: limit - c.room}
	return nil
}

// fullWith returns a full counter for which n requests wait, in the order of their numbers.
func fullWith(ctx context.Context, n int, roundTrip time.Duration) *distantCounter {
	c := &distantCounter{roundTrip: roundTrip}
	c.arrive(ctx, 0)
	time.Sleep(2 * roundTrip)
	for i := 1; i < n; i++ {
		c.arrive(ctx, i)
	}
	return c
}

func TestAQueueDrainsFasterThanRequestsCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fullWith(t.Context(), 400, 10*time.Millisecond)
		c.change(func() { c.room = 10_000 })
		for i := range 400 {
			if time.Sleep(5 * time.Millisecond); i == 40 {
				c.change(func() { c.longest = 0 })
			}
			c.arrive(t.Context(), 400+i)
		}
		c.all.Wait()
		assert.Len(t, c.granted, 800)
		assert.Equal(t, c.roundTrip, c.longest, "requests still wait")
		assert.Zero(t, c.queues.size.Load())
	})
}

func TestRoomGoesToThoseWhoCameFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fullWith(t.Context(), 300, 10*time.Millisecond)
		var want []int
		for _, room := range []int64{1, 2, 100, 7, 190} {
			c.change(func() { c.room = room })
			time.Sleep(100 * time.Millisecond)
			for range room {
				want = append(want, len(want))
			}
			c.change(func() { require.Equal(t, want, slices.Sorted(slices.Values(c.granted))) })
		}
		c.all.Wait()
	})
}

func TestAQueueDrainsWhateverItsAnswersAre(t *testing.T) {
	for name, answer := range map[string]func(*store.Part) error{
		"a grant with no usage": func(p *store.Part) error { p.Usage.Max = store.Unlimited; return nil }, //nolint:unparam // the other answers fail
		"an error":              func(*store.Part) error { return errors.New("it failed") },
		"a refusal for good": func(p *store.Part) error {
			return &store.Refusal{Part: store.Part{Counter: p.Counter, Amount: p.Amount}}
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := fullWith(t.Context(), 1000, 10*time.Millisecond)
			c.change(func() { c.answer = answer })
			c.all.Wait()
			assert.Less(t, c.longest, 20*c.roundTrip, name)
		})
	}
}

func TestAThousandWaitersAskAFullCounterAsOftenAsOne(t *testing.T) {
	for _, roundTrip := range []time.Duration{time.Millisecond, 200 * time.Millisecond} {
		asks := func(waiters int) (n int) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				c := fullWith(ctx, waiters, roundTrip)
				time.Sleep(10*time.Second + time.Microsecond)
				c.change(func() { n = c.asks })
				cancel()
				c.all.Wait()
			})
			return n
		}
		assert.Equal(t, asks(1), asks(1000), roundTrip)
	}
}
