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

func (s *recordingStore) Settle(_ context.Context, endings []store.Ending) ([]store.Receipt, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.offered += len(endings); s.down {
		return nil, store.ErrDown
	}
	s.settled += len(endings)
	return nil, nil
}

// outboxInOutage returns an outbox that holds n endings on one counter, and whose
// background retry is pausing.
func outboxInOutage(kind *store.Kind, lease time.Duration, n int) (*outbox, *recordingStore, []Target) {
	s := &recordingStore{down: true}
	o := newOutbox(&Config{Store: s, Lease: lease})
	t := Target{Rule: &Rule{Rule: store.Rule{Kind: kind, Lease: lease}}, Key: "key"}
	for range n {
		o.retry(&t, store.Ending{Counter: t.counter(), Ticket: store.Ticket{Leased: true}})
	}
	synctest.Wait()
	return o, s, []Target{t}
}

func TestAFailedFlushCostsTheSameHoweverMuchIsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const queued = 10_000
		o, s, targets := outboxInOutage(store.Budget, time.Hour, queued)
		s.offered = 0
		require.ErrorIs(t, o.flush(t.Context(), targets), store.ErrDown)
		assert.Equal(t, endingsPerCall, s.offered)

		s.down = false
		require.NoError(t, o.flush(t.Context(), targets))
		assert.Equal(t, queued, s.settled)
		time.Sleep(time.Second)
	})
}

func TestAnEndingIsStillSentAfterItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, s, targets := outboxInOutage(store.Cap, time.Millisecond, 1)
		time.Sleep(2 * time.Millisecond)
		s.down = false
		require.NoError(t, o.flush(t.Context(), targets))
		assert.Equal(t, 1, s.settled)
		time.Sleep(time.Second)
	})
}
