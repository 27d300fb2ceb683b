package link

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
)

const (
	// laneLife is how long a shard's lane is kept unused. Nothing else tells that
	// a node has left.
	laneLife = time.Minute

	// A detour is checked this often, and lasts at most this long.
	detourCheck = 50 * time.Millisecond
	detourLife  = time.Minute
)

// cluster is the part of *redis.ClusterClient that tells where keys live. An
// interface also finds it in a type that embeds the client.
type cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	SlaveForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// ring is the same for *redis.Ring.
type ring interface {
	GetShardClientForKey(key string) (*redis.Client, error)
}

// shard identifies a lane, by its node or else by its address.
type shard struct {
	node *redis.Client
	addr string
}

// router finds the lane for a key.
type router struct {
	link *Link

	// One of these is set.
	only    *lane
	cluster cluster
	ring    ring
	slots   *slotMap

	lanes    sync.Map // shard to *lane
	laneLife time.Duration

	// A cluster client blocks until it has first learned the cluster's layout.
	seeds       *redis.ClusterOptions // nil if they are hidden, or name no node
	discovered  atomic.Bool
	discoveries flight.Group[struct{}, error]
	discovery   breaker
	watchdog    watchdog
}

func newRouter(l *Link) *router {
	r := &router{link: l, laneLife: laneLife}
	r.watchdog = watchdog{link: l, probe: r.discover}
	if client := layerOf[*redis.ClusterClient](l.client); client != nil && len(client.Options().Addrs) > 0 {
		r.seeds = client.Options()
		r.watchdog.probeDirectly, r.watchdog.seesHandshake = r.probeSeed, true
	}
	r.discovery = breaker{timeout: l.timeout, recovered: func(ctx context.Context) bool {
		return l.rulesOutOutage(l.probeWithTimeout(ctx, r.discover))
	}}
	switch client := l.client.(type) {
	case cluster:
		r.cluster = client
	case ring:
		r.ring = client
	default:
		if wrapsCluster(client) {
			r.slots = &slotMap{link: l}
		} else {
			r.only = newLane(l, nil)
		}
	}
	return r
}

func (r *router) hidesCluster() bool { return r.slots != nil }

func (r *router) lane(ctx context.Context, key string) (*lane, error) {
	if r.only != nil {
		return r.only, nil
	}
	if r.ring == nil && !r.discovered.Load() {
		if err := r.awaitDiscovery(ctx); err != nil {
			return nil, err
		}
	}
	s, err := r.shard(ctx, key)
	if err != nil {
		r.reload()
		return nil, r.link.explain(err)
	}
	found, ok := r.lanes.Load(s)
	if !ok {
		ln := newLane(r.link, s.node)
		if found, ok = r.lanes.LoadOrStore(s, ln); !ok {
			r.freeWhenIdle(s, ln)
		}
	}
	return found.(*lane), nil //nolint:forcetypeassert // the map holds nothing else
}

func (r *router) shard(ctx context.Context, key string) (s shard, err error) {
	switch {
	case r.cluster != nil:
		s.node, err = r.cluster.MasterForKey(ctx, key)
	case r.ring != nil:
		s.node, err = r.ring.GetShardClientForKey(key)
	default:
		s.addr = r.slots.addr(key)
	}
	return s, err
}

// freeWhenIdle forgets ln once it is unused. A caller that has just found it can
// still use it.
func (r *router) freeWhenIdle(s shard, ln *lane) {
	time.AfterFunc(r.laneLife, func() {
		if ln.idle(r.laneLife) {
			r.lanes.Delete(s)
		} else {
			r.freeWhenIdle(s, ln)
		}
	})
}

// awaitDiscovery waits until the layout is known. All callers share one attempt,
// where go-redis would have each open a connection.
func (r *router) awaitDiscovery(ctx context.Context) error {
	if err := r.discovery.check(); err != nil {
		return err
	}
	failure, err := r.discoveries.Join(struct{}{}, r.attemptDiscovery).Wait(ctx)
	if err != nil {
		return err
	}
	return failure
}

// attemptDiscovery also ends when one of the watchdog's probes succeeds. Each asks
// a random node, so one frozen node is not taken for the whole cluster.
func (r *router) attemptDiscovery() error {
	_, err := runWatched(context.Background(), &r.watchdog, func(ctx context.Context) (struct{}, error) {
		first := make(chan error, 1)
		go func() { first <- r.discover(ctx) }()
		for !r.discovered.Load() && ctx.Err() == nil {
			select {
			case err := <-first:
				// The watchdog judges a timeout or a broken connection.
				if fault := r.link.faultOf(err); fault != faultTimeout && fault != faultBroken {
					return struct{}{}, err
				}
			case <-time.After(retryPause):
			}
		}
		return struct{}{}, nil
	})
	if r.discovered.Load() {
		return nil
	}
	if errors.Is(err, ErrDown) && !isReply(err) {
		r.discovery.trip(err)
	}
	return err
}

func (r *router) discover(ctx context.Context) (err error) {
	if r.slots != nil {
		err = r.slots.read(ctx)
	} else if _, err = r.cluster.MasterForKey(ctx, "any key"); knownToHaveFailed(err) {
		err = nil // The layout is known, and that key's shard is not every caller's.
	}
	if err == nil {
		r.link.reached.Store(true)
		r.discovered.Store(true)
	} else if r.link.faultOf(err) == faultBroken && r.seeds != nil {
		if rejection := r.probeSeed(ctx); turnsAway(rejection) {
			return rejection
		}
	}
	return err
}

// probeSeed asks one of the nodes that the cluster client was given, on a new connection.
func (r *router) probeSeed(ctx context.Context) error {
	o := r.seeds
	seed := redis.NewClient(&redis.Options{ // It only fills in the defaults.
		Addr:   o.Addrs[rand.IntN(len(o.Addrs))], //nolint:gosec // any node will do
		Dialer: o.Dialer, TLSConfig: o.TLSConfig, OnConnect: o.OnConnect, Username: o.Username, Password: o.Password,

		CredentialsProvider:          o.CredentialsProvider,
		CredentialsProviderContext:   o.CredentialsProviderContext,
		StreamingCredentialsProvider: o.StreamingCredentialsProvider,
	})
	defer func() { _ = seed.Close() }()
	return r.watchdog.direct(seed.Options(), true).run(ctx, func(ctx context.Context, node redis.Cmdable) error {
		return node.ClusterSlots(ctx).Err()
	})
}

// reload has the layout learned again, in the background. Left alone, a cluster
// client can take most of a minute to notice a failover.
func (r *router) reload() {
	if r.cluster != nil {
		r.cluster.ReloadState(context.Background())
	} else if r.slots != nil {
		r.slots.refresh()
	}
}

// reroute gives ln a detour if a replica has taken over from its primary, and
// reports whether it has. A reload alone is not enough: it asks a random node, and
// if that is the silent one, every later reload waits behind it for the client's
// read timeout.
func (r *router) reroute(ctx context.Context, ln *lane) bool {
	r.reload()
	if r.cluster == nil {
		return false
	}
	ln.detour.Store(nil)
	key := ln.probeKey()
	replica, err := r.cluster.SlaveForKey(ctx, key)
	if err != nil || replica == ln.node {
		return false
	}
	_, err = runUnprobed(ctx, r.link, func(ctx context.Context) (struct{}, error) { return struct{}{}, tryWrite(ctx, replica, key) })
	if err != nil {
		return false
	}
	if ln.detour.CompareAndSwap(nil, replica) {
		go r.endDetour(ln, replica, key) //nolint:gosec // the detour outlives the probe
	}
	return true
}

// endDetour removes a detour once the cluster client has heard of the failover.
// Otherwise it would still be there when the old primary takes over again.
func (r *router) endDetour(ln *lane, replica *redis.Client, key string) {
	defer ln.detour.CompareAndSwap(replica, nil)
	for start := time.Now(); ln.detour.Load() == replica && time.Since(start) < detourLife; {
		time.Sleep(detourCheck)
		if primary, err := r.cluster.MasterForKey(context.Background(), key); err != nil || primary != ln.node {
			return
		}
	}
}
