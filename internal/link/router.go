package link

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// cluster is the part of *redis.ClusterClient that tells where keys live. An
// interface also finds it in a type that embeds the client.
type cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	SlaveForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// router finds the lane for a key.
type router struct {
	link    *Link
	cluster cluster     // or nil
	ring    *redis.Ring // or nil
	only    *lane       // if it is neither
	lanes   sync.Map    // *redis.Client to *lane

	// A cluster client blocks until it has first learned the cluster's layout.
	discovered atomic.Bool
	discovery  breaker
}

func newRouter(l *Link) *router {
	r := &router{link: l}
	switch client := l.client.(type) {
	case cluster:
		r.cluster = client
		r.discovery = breaker{timeout: l.timeout, probe: r.discover}
	case *redis.Ring:
		r.ring = client
	default:
		r.only = newLane(l, nil)
	}
	return r
}

func (r *router) lane(ctx context.Context, key string) (*lane, error) {
	if r.only != nil {
		return r.only, nil
	}
	if r.cluster != nil && !r.discovered.Load() {
		if err := r.awaitDiscovery(ctx); err != nil {
			return nil, err
		}
	}
	node, err := r.node(ctx, key)
	if err != nil {
		return nil, r.link.classify(err)
	}
	found, ok := r.lanes.Load(node)
	if !ok {
		found, _ = r.lanes.LoadOrStore(node, newLane(r.link, node))
	}
	return found.(*lane), nil //nolint:forcetypeassert // the map holds nothing else
}

func (r *router) node(ctx context.Context, key string) (*redis.Client, error) {
	if r.ring != nil {
		return r.ring.GetShardClientForKey(key)
	}
	return r.cluster.MasterForKey(ctx, key)
}

func (r *router) awaitDiscovery(ctx context.Context) error {
	if err := r.discovery.check(); err != nil {
		return err
	}
	_, err := bounded(ctx, r.link, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, r.discover(ctx)
	})
	if unanswered(err) && ctx.Err() == nil {
		r.discovery.trip(err)
	}
	return err
}

func (r *router) discover(ctx context.Context) error {
	_, err := r.cluster.MasterForKey(ctx, "any key")
	if err == nil {
		r.discovered.Store(true)
	}
	return err
}

// reload asks the cluster client to learn the layout again, in the background.
// Left alone it can take most of a minute to notice a failover.
func (r *router) reload() {
	if r.cluster != nil {
		r.cluster.ReloadState(context.Background())
	}
}

// heir returns the replica that has taken key over from a silent primary, or
// nil. A reload alone is not enough: it asks a random node, and if that is the
// silent one, every later reload waits behind it for the client's read timeout.
func (r *router) heir(ctx context.Context, key string, primary *redis.Client) *redis.Client {
	if r.cluster == nil {
		return nil
	}
	r.reload()
	replica, err := r.cluster.SlaveForKey(ctx, key)
	if err != nil || replica == primary {
		return nil
	}
	_, err = bounded(ctx, r.link, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, tryWrite(ctx, replica, key)
	})
	if err != nil {
		return nil
	}
	return replica
}
