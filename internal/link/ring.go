package link

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// downRing finds out why a Ring takes all its shards for down. The Ring pings them,
// and counts any error against them, also a wrong password.
type downRing struct {
	link   *Link
	shards func() []*redis.Options

	check   schedule
	pings   flight.Group[struct{}, error]
	verdict atomic.Pointer[error]
}

func newDownRing(l *Link, ring *redis.RingOptions) *downRing {
	return &downRing{link: l, shards: sync.OnceValue(func() (shards []*redis.Options) {
		for _, addr := range ring.Addrs {
			shard := ring.NewClient(&redis.Options{ // The user's NewClient may add to them.
				Addr: addr, Dialer: ring.Dialer, TLSConfig: ring.TLSConfig, OnConnect: ring.OnConnect,
				Username: ring.Username, Password: ring.Password, DB: ring.DB,

				CredentialsProvider:          ring.CredentialsProvider,
				CredentialsProviderContext:   ring.CredentialsProviderContext,
				StreamingCredentialsProvider: ring.StreamingCredentialsProvider,
			})
			shards = append(shards, shard.Options())
			_ = shard.Close()
		}
		return shards
	})}
}

// mistake returns what is wrong with the setup, or nil for a real outage. Only the
// first callers wait for the answer.
func (r *downRing) mistake(ctx context.Context) error {
	if verdict := r.verdict.Load(); verdict != nil {
		if r.check.claim(retryAfter) {
			r.pings.Join(struct{}{}, r.ping)
		}
		return *verdict
	}
	verdict, err := r.pings.Join(struct{}{}, r.ping).Wait(ctx)
	return cmp.Or(err, verdict)
}

func (r *downRing) ping() (verdict error) {
	defer func() { r.verdict.Store(&verdict) }()
	shards := r.shards()
	results := make(chan error, len(shards))
	for _, options := range shards {
		go func() {
			results <- r.link.probeWithTimeout(context.Background(), func(ctx context.Context) error {
				shard := direct{link: r.link, options: options, distance: new(distance), checkTLS: true}
				return shard.run(ctx, func(ctx context.Context, shard redis.Cmdable) error { return shard.Ping(ctx).Err() })
			})
		}()
	}
	for range shards {
		if err := <-results; r.link.faultOf(err) == faultOther {
			return fmt.Errorf("the Ring takes its shards for down, because its PING fails: %w", r.link.explain(err))
		}
	}
	return nil
}
