package redisstore_test

import (
	"context"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// documentedACL returns the rules of each ACL line in docs/storage.md: for the
// stores, for INFO, and for a Cluster.
func documentedACL(t *testing.T) (base, info, cluster []string) {
	page, err := fs.ReadFile(rig.Module(), "docs/storage.md")
	require.NoError(t, err)
	lines := regexp.MustCompile(`(?m)^ACL SETUSER caps (.*)$`).FindAllStringSubmatch(string(page), -1)
	require.Len(t, lines, 3)
	return strings.Fields(lines[0][1]), strings.Fields(lines[1][1]), strings.Fields(lines[2][1])
}

func TestTheDocumentedACLHasEveryCommandOfTheScripts(t *testing.T) {
	t.Parallel()
	base, info, _ := documentedACL(t)
	files, err := fs.Glob(rig.Module(), "lua/*.lua")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		source, err := fs.ReadFile(rig.Module(), file)
		require.NoError(t, err)
		for _, call := range regexp.MustCompile(`call\('(\w+)'`).FindAllStringSubmatch(string(source), -1) {
			assert.Contains(t, slices.Concat(base, info), "+"+strings.ToLower(call[1]), file)
		}
	}
}

func TestTheDocumentedACLIsEnoughAndNoMore(t *testing.T) {
	t.Parallel()
	base, info, cluster := documentedACL(t)
	for name, needed := range map[string][]string{"with INFO": slices.Concat(base, info), "without INFO": base} {
		t.Run(name, func(t *testing.T) {
			s, rules := rig.ShopOn(rig.OwnServer(t), rig.FormatLimits...), needed
			if rig.OnCluster() {
				s, rules = rig.NewShop(t, rig.FormatLimits...), slices.Concat(needed, cluster)
			}
			useEveryCommand(t, s, connectUnderACL(t, s.Server, rules))

			var stats string
			var denied []string
			s.EachNode(func(ctx context.Context, node *redis.Client) {
				stats += node.Info(ctx, "commandstats").Val()
				log, err := node.Do(ctx, "ACL", "LOG", 100).Slice() // An old go-redis can't parse a new server's.
				require.NoError(t, err)
				for _, entry := range log {
					fields, _ := entry.(map[any]any)
					object, ok := fields["object"].(string)
					require.True(t, ok, entry)
					// go-redis tries CLIENT when it connects, and goes on without it.
					if command, _, _ := strings.Cut(object, "|"); command != "client" {
						denied = append(denied, command)
					}
				}
			})
			if slices.Contains(needed, "+info") {
				assert.Empty(t, denied)
			} else {
				assert.Equal(t, []string{"info"}, slices.Compact(denied))
			}
			for _, rule := range needed {
				if command, ok := strings.CutPrefix(rule, "+"); ok {
					assert.Regexp(t, "cmdstat_"+command+":calls=[1-9]", stats)
				}
			}
		})
	}
}

// connectUnderACL returns the client of a new user, on servers whose scripts,
// statistics and ACL log are empty.
func connectUnderACL(t *testing.T, s *rig.Server, rules []string) *rig.Wire {
	s.FlushScripts()
	s.EachNode(func(ctx context.Context, node *redis.Client) {
		require.NoError(t, node.ACLSetUser(ctx, "caps", append([]string{"reset"}, rules...)...).Err())
		require.NoError(t, node.ACLLogReset(ctx).Err())
		require.NoError(t, node.ConfigResetStat(ctx).Err())
	})
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: s.Addrs, Username: "caps", Password: "PASSWORD", ReadOnly: rig.OnCluster()})
	t.Cleanup(func() { _ = client.Close() })
	w := &rig.Wire{Client: client, Server: s, Sent: make(map[string][]any)}
	client.AddHook(w)
	return w
}

func useEveryCommand(t *testing.T, s *rig.Shop, w *rig.Wire) {
	ctx, stores := t.Context(), rig.NewFormatStores(t, s, w.Client)
	r := stores.MustReserve(rig.FormatRequest)
	require.NoError(t, r.Grow(ctx, 1))
	require.NoError(t, r.Cancel(ctx))
	stores.MustReserve(rig.Acme.N(10))
	stores.MustRefuse(rig.Acme)
	s.Advance(rig.Lease)
	stores.MustCreate(rig.Acme, 1)
	stores.MustDelete(rig.Acme)
	require.NoError(t, stores.Refresh(ctx, rig.Acme))
	assert.Len(t, rig.ListedUse(t, stores.List(ctx)), 3)
	require.ErrorIs(t, stores.Sizes.Check(ctx, rig.Acme, 1001), rediscaps.ErrTooLarge)

	for _, result := range []error{rig.ErrDatabase, nil} {
		_, err := stores.Cache.GetOrLoad(ctx, "acme", "1", func(context.Context) (map[string]string, error) { return nil, result })
		require.ErrorIs(t, err, result)
	}
	require.NoError(t, stores.Cache.Set(ctx, "acme", "2", nil))
	require.NoError(t, stores.Cache.Delete(ctx, "acme", "1"))
	require.NoError(t, stores.Cache.Clear(ctx, "acme"))

	// After a broken connection a store probes the server, and reads again.
	w.Once("mget", func(func() error) error { return io.ErrUnexpectedEOF })
	_, err := stores.Cache.Get(ctx, "acme", "2")
	require.ErrorIs(t, err, rediscaps.ErrMiss)
}
