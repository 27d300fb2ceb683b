package pending_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/pending"
)

var errDown = errors.New("down")

// sums is a store that adds up what it is sent. A write of 0 is not retried.
type sums struct {
	pending.Queue[int]
	mu       sync.Mutex
	down     bool
	received map[string]int
}

func newSums() *sums {
	s := &sums{down: true, received: make(map[string]int)}
	s.Merge = func(older, newer int) int { return older + newer }
	s.Retry = func(n int, _ error) (int, bool) { return n, n > 0 }
	s.Send = func(_ context.Context, key string, n int) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.down {
			return errDown
		}
		s.received[key] += n
		return nil
	}
	return s
}

func (s *sums) comeBack() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = false
}

func TestWritesOutlastAnyOutageAndAreSentOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, want := newSums(), make(map[string]int)
		for i := range 200 {
			key := fmt.Sprint(i)
			require.ErrorIs(t, s.Write(t.Context(), key, 1), errDown)
			s.Add(key, 2)
			want[key] = 3
		}
		s.Add("given up", 0)
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Equal(t, 200, s.Len())
		assert.True(t, s.Any("7", func(n int) bool { return n == 3 }))

		s.comeBack()
		time.Sleep(time.Second)
		synctest.Wait()
		assert.Equal(t, want, s.received)
		assert.Zero(t, s.Len())
	})
}

func TestFlushDoesNotWaitForTheBackground(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSums()
		s.Add("a", 1)
		s.Add("b", 2)
		synctest.Wait()
		s.comeBack()
		require.NoError(t, s.Flush(t.Context(), "a"))
		assert.Equal(t, map[string]int{"a": 1}, s.received)
		require.NoError(t, s.FlushAll(t.Context()))
		assert.Equal(t, map[string]int{"a": 1, "b": 2}, s.received)
		time.Sleep(time.Second)
	})
}

func TestCallersDoNotEachWaitOutASlowFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSums()
		send := s.Send
		s.Send = func(ctx context.Context, key string, n int) error {
			time.Sleep(time.Second)
			return send(ctx, key, n)
		}
		s.Add("a", 1)
		synctest.Wait()

		start := time.Now()
		var callers sync.WaitGroup
		for range 100 {
			callers.Go(func() { assert.ErrorIs(t, s.Flush(t.Context(), "a"), errDown) })
		}
		callers.Wait()
		assert.Equal(t, 2*time.Second, time.Since(start), "the Send under way, and one more")

		s.comeBack()
		time.Sleep(time.Minute)
	})
}

func TestAFailureFromBeforeACallIsNotItsResult(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSums()
		send := s.Send
		s.Send = func(ctx context.Context, key string, n int) error {
			defer time.Sleep(time.Second)
			return send(ctx, key, n)
		}
		s.Add("a", 1)
		synctest.Wait()
		s.comeBack()
		require.NoError(t, s.Flush(t.Context(), "a"))
		time.Sleep(time.Minute)
	})
}
