package redisstore_test

import (
	"os"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/redisstore"
	"github.com/rediscaps/rediscaps/internal/store"
	"github.com/rediscaps/rediscaps/internal/storetest"
)

var scripts = redisstore.LoadScripts(os.DirFS("../.."))

func open(t *testing.T, clock *storetest.Clock) store.Store {
	if os.Getenv(redisproc.EnvBinary) != "" {
		server := redistest.New(t)
		clock.FixedDate, clock.Moved = true, server.Advance
		return redisstore.New(server.Client, scripts, time.Minute)
	}
	mini := miniredis.RunT(t)
	mini.SetTime(clock.Began)
	client := redis.NewClient(&redis.Options{Addr: mini.Addr()})
	t.Cleanup(func() { _ = client.Close() })
	clock.Moved = func(d time.Duration) {
		mini.FastForward(d)
		mini.SetTime(clock.Wall())
	}
	return redisstore.New(client, scripts, time.Minute)
}

func TestItIsAStore(t *testing.T) {
	t.Parallel()
	storetest.Run(t, open)
}

func TestItGivesTheAnswersOfTheMemoryStoreStepByStep(t *testing.T) {
	t.Parallel()
	steps := 100 // A script call takes miniredis far longer.
	if os.Getenv(redisproc.EnvBinary) != "" {
		steps = 400
	}
	inMemory := func(_ *testing.T, clock *storetest.Clock) store.Store {
		return memstore.NewWithClock(clock.Wall, clock.Elapsed)
	}
	storetest.Compare(t, inMemory, open, steps)
}
