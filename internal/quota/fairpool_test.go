package quota_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// heldCounter is a Counter whose calls, but for acme's, return only when the test says so.
type heldCounter struct {
	started chan string // the tenant of each call
	proceed chan struct{}
	openAll func()
}

func startWithHeldCounter(t *testing.T, slots int, options ...func(*rediscaps.CountConfig)) (*rig.Process, *heldCounter) {
	c := &heldCounter{started: make(chan string, 1000), proceed: make(chan struct{})}
	c.openAll = sync.OnceFunc(func() { close(c.proceed) })
	s := rig.NewShop(t, rig.SplitBy(rig.Projects(5), "user"))
	t.Cleanup(c.openAll)
	return s.Start(append([]func(*rediscaps.CountConfig){func(cfg *rediscaps.CountConfig) {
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

// crowdOf starts a create for each of a tenant's users, and returns once all are
// in Counter or waiting for it. wait returns how many were granted.
func crowdOf(p *rig.Process, tenant string, users int) (wait func() int) {
	asked := func() int {
		return len(p.Shop.Keys()) + len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
	}
	before, errs := asked(), make(chan []error, 1)
	go func() {
		errs <- rig.Together(users, func(i int) error { return p.Create(rediscaps.For(tenant).With("user", fmt.Sprint(i))) })
	}()
	// Each look lists all keys, and looking too often starves the scripts on a busy machine.
	require.Eventually(p.Shop.T, func() bool { return asked() >= before+users }, 3*rig.Patience, 20*time.Millisecond, "all have asked")
	return func() int { return rig.Granted(p.Shop.T, rig.Receive(p.Shop.T, errs)) }
}

func TestTenantsWithASlowCounterLeaveCallbacksForOthers(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"Redis is up": false, "Redis is down": true} {
		for _, c := range []struct{ slots, tenants int }{{32, 1}, {32, 3}, {2, 1}} {
			t.Run(fmt.Sprintf("%s, %d slots, %d slow", name, c.slots, c.tenants), func(t *testing.T) {
				p, counter := startWithHeldCounter(t, c.slots)
				p.SetDown(down)
				var crowds []func() int
				for i := range c.tenants {
					crowds = append(crowds, crowdOf(p, fmt.Sprint("slow", i), 40))
				}
				assert.Equal(t, 10, crowdOf(p, "acme", 10)())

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
	wait := crowdOf(p, "slow", 40)
	rig.Eventually(t, "its callbacks run side by side", func() bool { return len(counter.started) >= 10 })
	require.Equal(t, 1, crowdOf(p, "acme", 1)())
	assert.LessOrEqual(t, len(counter.started), 11)
	counter.openAll()
	assert.Equal(t, 40, wait())
}

func TestCallbacksThatNeverReturnDoNotPileUpOverAllSlots(t *testing.T) {
	t.Parallel()
	p, counter := startWithHeldCounter(t, 4, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = 300 * time.Millisecond })
	for round := range 3 {
		for _, err := range rig.Together(4, func(i int) error { return p.Create(rediscaps.For("hung").With("user", fmt.Sprint(round, i))) }) {
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		}
	}
	assert.LessOrEqual(t, len(counter.started), 2)

	// A busy machine can use up the CallbackTimeout of any one try.
	users := 0
	createsFor := func(tenant string) func() bool {
		return func() bool {
			users++
			return p.Create(rediscaps.For(tenant).With("user", fmt.Sprint("new ", users))) == nil
		}
	}
	rig.Eventually(t, "another tenant has a slot", createsFor("acme"))
	counter.openAll()
	rig.Eventually(t, "the tenant has its share back", createsFor("hung"))
}

func TestTenantsThatWaitForACallbackTakeTurns(t *testing.T) {
	t.Parallel()
	p, counter := startWithHeldCounter(t, 1)
	first := crowdOf(p, "first", 30)
	require.Equal(t, "first", rig.Receive(t, counter.started))
	second := crowdOf(p, "second", 30)
	rig.Eventually(t, "every caller has taken its counter's lock", func() bool { return len(p.Shop.Keys()) == 60 })

	turns := make(map[string]int)
	for range 20 {
		counter.proceed <- struct{}{}
		turns[rig.Receive(t, counter.started)]++
		time.Sleep(time.Millisecond) // Nothing shows when a caller has joined the queue.
	}
	assert.InDelta(t, 10, turns["second"], 4)
	counter.openAll()
	assert.Equal(t, 60, first()+second())
}
