package main

import (
	"context"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// openRedis returns a client for url, or for an embedded Redis if url is empty.
// It does not connect: the service works while Redis is down.
func openRedis(url string) (client *redis.Client, closeAll func(), err error) {
	if url != "" {
		opts, err := redis.ParseURL(url)
		if err != nil {
			return nil, nil, err
		}
		client = redis.NewClient(opts)
		return client, func() { _ = client.Close() }, nil
	}

	embedded, err := miniredis.Run()
	if err != nil {
		return nil, nil, err
	}
	ctx, stopClock := context.WithCancel(context.Background())
	go keepTime(ctx, embedded)
	client = redis.NewClient(&redis.Options{Addr: embedded.Addr()})
	return client, func() {
		stopClock()
		_ = client.Close()
		embedded.Close()
	}, nil
}

// keepTime moves miniredis's clock. Left alone it stands still, and no lease,
// count or cache entry would ever expire.
func keepTime(ctx context.Context, embedded *miniredis.Miniredis) {
	ticker := time.NewTicker(100 * time.Millisecond)
	defer ticker.Stop()
	for last := time.Now(); ; {
		select {
		case now := <-ticker.C:
			embedded.FastForward(now.Sub(last))
			last = now
		case <-ctx.Done():
			return
		}
	}
}
