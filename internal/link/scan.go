package link

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"

	"github.com/redis/go-redis/v9"
)

const scanPage = 500

// ErrHiddenCluster means that the client wraps a cluster client in a way that
// hides the nodes, so a scan would see only one of them.
var ErrHiddenCluster = errors.New("the client hides the nodes of its cluster: pass the *redis.ClusterClient itself")

// Scan yields the keys that match pattern, a page at a time, and stops after an
// error. If key is not empty, only the server of its slot is searched, and no such
// key may exist.
func (l *Link) Scan(ctx context.Context, pattern, key string) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		servers, err := l.servers(ctx, key)
		if err != nil {
			yield(nil, err)
			return
		}
		for _, server := range servers {
			for cursor, first := uint64(0), true; first || cursor != 0; first = false {
				page, err := runUnprobed(ctx, l, func(ctx context.Context) (*redis.ScanCmd, error) {
					cmd := server.Scan(ctx, cursor, pattern, scanPage)
					return cmd, cmd.Err()
				})
				if err != nil {
					yield(nil, err)
					return
				}
				var keys []string
				if keys, cursor = page.Val(); len(keys) > 0 && !yield(keys, nil) {
					return
				}
			}
		}
	}
}

func (l *Link) servers(ctx context.Context, key string) ([]redis.Cmdable, error) {
	cluster := l.router.cluster
	if cluster == nil {
		if !l.plainClient && l.sharded(ctx) {
			return nil, ErrHiddenCluster
		}
		return []redis.Cmdable{l.client}, nil
	}
	return runUnprobed(ctx, l, func(ctx context.Context) ([]redis.Cmdable, error) {
		if key != "" {
			node, err := l.owner(ctx, key)
			return []redis.Cmdable{node}, err
		}
		var mu sync.Mutex
		var nodes []redis.Cmdable
		err := cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
			mu.Lock()
			defer mu.Unlock()
			nodes = append(nodes, node)
			return nil
		})
		return nodes, err
	})
}

// owner returns the node that has all the keys of key's slot. key must not exist.
//
// SCAN is never redirected, so the client's map of the slots may be out of date
// without an error. A command for a missing key is redirected, even while its slot
// has only begun to move.
func (l *Link) owner(ctx context.Context, key string) (*redis.Client, error) {
	cluster := l.router.cluster
	for reloaded := false; ; reloaded = true {
		node, err := cluster.MasterForKey(ctx, key)
		if err != nil {
			return nil, err
		}
		if err = node.Exists(ctx, key).Err(); !isRedirect(err) {
			return node, nil // Any other trouble fails the SCAN too.
		}
		if reloaded {
			return nil, fmt.Errorf("the keys are moving to another node: %w", err)
		}
		// This waits for a new map, which ReloadState does not.
		if err = cluster.ForEachMaster(ctx, func(context.Context, *redis.Client) error { return nil }); err != nil {
			return nil, err
		}
	}
}

func (l *Link) sharded(ctx context.Context) bool {
	slots, err := runUnprobed(ctx, l, func(ctx context.Context) ([]redis.ClusterSlot, error) {
		return l.client.ClusterSlots(ctx).Result()
	})
	return err == nil && len(slots) > 1
}
