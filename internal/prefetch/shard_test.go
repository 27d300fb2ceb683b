package prefetch

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/store"
)

func TestShardFindsNeitherANeighbourNorADroppedCounter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := New(nil, time.Second)
		id := store.Counter{Rule: new(store.Rule), Tenant: "acme"}
		s := pool.lock(id)
		added := s.counter(id)
		assert.Same(t, added, s.find(id))
		assert.Nil(t, s.find(store.Counter{Rule: id.Rule, Tenant: "acme", Values: ":user=ann"}))
		s.mu.Unlock()

		time.Sleep(time.Minute)
		defer pool.lock(id).mu.Unlock()
		assert.Nil(t, s.find(id))
	})
}
