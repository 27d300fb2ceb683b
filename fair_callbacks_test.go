package rediscaps_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// heldCounter is a Counter whose calls, but for acme's, return only when the test says so.
type heldCounter struct {
	started chan string // the tenant of each call
	proceed chan struct{}
	openAll func()
}

func startWithHeldCounter(t *testing.T, slots int, options ...func(*rediscaps.CountConfig)) (*process, *heldCounter) {
	c := &heldCounter{started: make(chan string, 1000), proceed: make(chan struct{})}
	c.openAll = sync.OnceFunc(func() { close(c.proceed) })
	s := newShop(t, splitBy(projects(5), "user"))
	t.Cleanup(c.openAll)
	return s.start(append([]func(*rediscaps.CountConfig){func(cfg *rediscaps.CountConfig) {
		cfg.MaxCallbacks, cfg.CallbackTimeout = slots, time.Hour
		cfg.Counter = func(_ context.Context, key rediscaps.Key) (int64, error) {
			if key.Tenant != "acme" {
				c.started <- key.Tenant
				<-c.proceed
			}
			return 0, nil
		}
	}}, options...)...), c
}

// crowd starts a create for each of a tenant's users, and returns once all are
// in Counter or waiting for it. wait returns how many were granted.
func (p *process) crowd(tenant string, users int) (wait func() int) {
	asked := func() int {
		return len(p.shop.keys()) + len(p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
	}
	before, errs := asked(), make(chan []error, 1)
	go func() {
		errs <- together(users, func(i int) error { return p.create(rediscaps.For(tenant).With("user", fmt.Sprint(i))) })
	}()
	eventually(p.shop.t, "all have asked", func() bool { return asked() >= before+users })
	return func() int { return granted(p.shop.t, receive(p.shop.t, errs)) }
}

func TestTenantsWithASlowCounterLeaveCallbacksForOthers(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"Redis is up": false, "Redis is down": true} {
		for _, c := range []struct{ slots, tenants int }{{32, 1}, {32, 3}, {2, 1}} {
			t.Run(fmt.Sprintf("%s, %d slots, %d slow", name, c.slots, c.tenants), func(t *testing.T) {
				p, counter := startWithHeldCounter(t, c.slots)
				p.setDown(down)
				var crowds []func() int
				for i := range c.tenants {
					crowds = append(crowds, p.crowd(fmt.Sprint("slow", i), 40))
				}
				assert.Equal(t, 10, p.crowd("acme", 10)())

				counter.openAll()
				for _, wait := range crowds {
					assert.Equal(t, 40, wait())
				}
			})
		}
	}
}

func TestOneTenantRunsAboutAThirdOfTheCallbacks(t *testing.T) {
	t.Parallel()
	p, counter := startWithHeldCounter(t, 32)
	wait := p.crowd("slow", 40)
	eventually(t, "its callbacks run side by side", func() bool { return len(counter.started) >= 10 })
	require.Equal(t, 1, p.crowd("acme", 1)())
	assert.LessOrEqual(t, len(counter.started), 11)
	counter.openAll()
	assert.Equal(t, 40, wait())
}

func TestCallbacksThatNeverReturnDoNotPileUpOverAllSlots(t *testing.T) {
	t.Parallel()
	p, counter := startWithHeldCounter(t, 4, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = 300 * time.Millisecond })
	for round := range 3 {
		for _, err := range together(4, func(i int) error { return p.create(rediscaps.For("hung").With("user", fmt.Sprint(round, i))) }) {
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		}
	}
	assert.LessOrEqual(t, len(counter.started), 2)
	p.mustCreate(acme.With("user", "ann"), 1)

	counter.openAll()
	eventually(t, "the tenant has its share back", func() bool { return p.create(rediscaps.For("hung").With("user", "new")) == nil })
}

func TestTenantsThatWaitForACallbackTakeTurns(t *testing.T) {
	t.Parallel()
	p, counter := startWithHeldCounter(t, 1)
	first := p.crowd("first", 30)
	require.Equal(t, "first", receive(t, counter.started))
	second := p.crowd("second", 30)

	turns := make(map[string]int)
	for range 20 {
		counter.proceed <- struct{}{}
		turns[receive(t, counter.started)]++
		time.Sleep(time.Millisecond) // Nothing shows when a caller has joined the queue.
	}
	assert.InDelta(t, 10, turns["second"], 4)
	counter.openAll()
	assert.Equal(t, 60, first()+second())
}
