package memstore_test

import (
	"testing"

	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/store"
	"github.com/rediscaps/rediscaps/internal/storetest"
)

func TestItIsAStore(t *testing.T) {
	storetest.Run(t, func(_ *testing.T, clock *storetest.Clock) store.Store {
		return memstore.NewWithClock(clock.Wall, clock.Elapsed)
	})
}
