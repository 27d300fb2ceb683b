package quota

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

// recordingStore has only the methods that the outbox calls.
type recordingStore struct {
	store.Store
	mu               sync.Mutex
	down             bool
	offered, settled int
}

func (s *recordingStore) Apply(_ context.Context, step store.Step) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.offered += len(step.Parts); s.down {
		return store.ErrDown
	}
	s.settled += len(step.Parts)
	withAction(step.Parts, store.None)
	return nil
}

// outboxInOutage returns an outbox that holds n endings on one counter, and whose
// background retry is pausing.
func outboxInOutage(kind *store.Kind, lease time.Duration, n int) (*outbox, *recordingStore, []store.Part) {
	s := &recordingStore{down: true}
	o := &New(Config{Store: s}).outbox
	c := store.Counter{Rule: &store.Rule{Kind: kind, Settings: store.Settings{Lease: lease}}}
	for range n {
		o.retry(store.Part{Counter: c, Action: store.Commit, Ticket: store.Ticket{Leased: true}})
	}
	synctest.Wait()
	return o, s, []store.Part{{Counter: c}}
}

func TestAFailedFlushCostsTheSameHoweverMuchIsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const queued = 10_000
		o, s, parts := outboxInOutage(store.Budget, time.Hour, queued)
		s.offered = 0
		require.ErrorIs(t, o.flush(t.Context(), parts), store.ErrDown)
		assert.Equal(t, endingsPerCall, s.offered)

		s.down = false
		require.NoError(t, o.flush(t.Context(), parts))
		assert.Equal(t, queued, s.settled)
		time.Sleep(time.Second)
	})
}

func TestAnEndingIsStillSentAfterItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, s, parts := outboxInOutage(store.Cap, time.Millisecond, 1)
		time.Sleep(2 * time.Millisecond)
		s.down = false
		require.NoError(t, o.flush(t.Context(), parts))
		assert.Equal(t, 1, s.settled)
		time.Sleep(time.Second)
	})
}
