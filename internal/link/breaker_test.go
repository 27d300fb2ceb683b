package link_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/link"
)

func TestAServerThatKeepsRefusingWritesIsLeftAlone(t *testing.T) {
	server := miniredis.RunT(t)
	client := redis.NewClient(&redis.Options{Addr: server.Addr(), MaxRetries: -1})
	defer func() { _ = client.Close() }()
	p, l := newTapOn(client), link.New(client, patience)

	server.SetError("READONLY You can't write against a read only replica.")
	unsent := func() bool {
		trips := p.trips.Load()
		return errors.Is(say(t.Context(), l, "key"), link.ErrDown) && p.trips.Load() == trips
	}
	require.Eventually(t, unsent, patience, time.Millisecond)
	require.Never(t, func() bool { return !unsent() }, 100*time.Millisecond, time.Millisecond, "though it answers the probes")

	server.SetError("")
	require.Eventually(t, func() bool { return say(t.Context(), l, "key") == nil }, patience, time.Millisecond)
}

func TestTimeInTheQueueIsNoOutage(t *testing.T) {
	t.Parallel()
	const timeout = 3 * time.Second
	client, p := newTap(t)
	l := link.New(client, timeout)
	require.NoError(t, say(t.Context(), l, "warm"))

	// Every sender's round trip takes most of the timeout, and the next takes the rest.
	var sent atomic.Int32
	answered := make(chan struct{})
	p.seen = func(context.Context, redis.Cmder) {
		if sent.Add(1) > 8 {
			<-answered
		} else {
			<-time.After(timeout * 6 / 10)
		}
	}
	var first sync.WaitGroup
	defer first.Wait()
	defer close(answered)
	require.Eventually(t, func() bool {
		if l.Queued() == 0 && sent.Load() < 8 {
			first.Go(func() { _ = say(t.Context(), l, "first") })
		}
		return sent.Load() >= 8
	}, patience, 5*time.Millisecond)

	require.ErrorIs(t, say(t.Context(), l, "queued"), link.ErrBusy)
}
