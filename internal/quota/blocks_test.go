package quota

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/store"
)

// blockedAt is a refusal at the given time on the counter's clock, by blocks that
// are overdue a second later.
func blockedAt(now time.Duration) *store.Refusal {
	return &store.Refusal{Part: store.Part{State: &store.State{Now: now}}, BlockedFor: time.Second}
}

func TestWaitForBlocksEndsEvenIfTheStoresClockStandsStill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var wait blockWait
		assert.True(t, wait.goesOn(blockedAt(0)))
		time.Sleep(time.Second - 1)
		assert.True(t, wait.goesOn(blockedAt(0)))
		time.Sleep(time.Nanosecond)
		assert.False(t, wait.goesOn(blockedAt(0)))
	})
}

// A recount that outlasts the pause lets healthy processes take new blocks.
func TestWaitForBlocksBeginsAgainForNewerOnesButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var wait blockWait
		began := time.Now()
		for range maxBlockWaits {
			assert.True(t, wait.goesOn(blockedAt(time.Since(began))))
			time.Sleep(2 * time.Second)
		}
		assert.False(t, wait.goesOn(blockedAt(time.Since(began))))
	})
}
