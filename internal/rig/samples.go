package rig

import (
	"context"
	"encoding/json"
	"io/fs"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// MonthWithTimeLeft returns the start of this month, or waits for the next if that is near.
func MonthWithTimeLeft() time.Time {
	soon := time.Now().UTC().Add(time.Minute)
	start := time.Date(soon.Year(), soon.Month(), 1, 0, 0, 0, 0, time.UTC)
	time.Sleep(time.Until(start))
	return start
}

// StoredKey is a hash with its fields, or a string with its value.
type StoredKey struct {
	TTL    int64             `json:"ttl_ms"`
	Fields map[string]string `json:"fields,omitempty"`
	Value  string            `json:"value,omitempty"`
}

func FormatFixture(t *testing.T) (stored map[string]StoredKey) {
	data, err := fs.ReadFile(Module(), "testdata/format-v1.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &stored))
	return stored
}

// formatStores is one store of each kind.
type formatStores struct {
	*Process
	Sizes *rediscaps.SizeLimiter
	Cache *rediscaps.HashStore[map[string]string]
}

var (
	FormatRequest = Acme.With("user", "a:n n").With("kind", "gpu")
	FormatLimits  = []rediscaps.Limit{
		Projects(10),
		OnlyIf(SplitBy(Hourly(60), "user", "kind"), rediscaps.Has("user"), rediscaps.OneOf("kind", "tpu", "gpu")),
		OnlyIf(AsGlobal(CapNamed("all gpus", 100)), rediscaps.Has("kind"), rediscaps.Equals("kind", "gpu"), rediscaps.NotEquals("user", "")),
	}
)

func NewFormatStores(t *testing.T, s *Shop, client redis.UniversalClient) formatStores {
	var planned rediscaps.CountConfig
	s.WithPlans(&planned)
	stores := formatStores{Process: &Process{Shop: s}}
	var errs [3]error
	stores.CountLimiter, errs[0] = rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: s.Limits, Counter: s.Count, Timeout: Patience,
	})
	stores.Sizes, errs[1] = rediscaps.NewSizeLimiter(client, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{CapNamed("upload", 1000)}, MaxFunc: planned.MaxFunc, Timeout: Patience,
	})
	stores.Cache, errs[2] = rediscaps.NewHashStore[map[string]string](client, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, NotFoundTTL: time.Minute, Timeout: Patience,
	})
	require.Zero(t, errs)
	return stores
}

// IdentityFor returns the identity of the server that holds key.
func IdentityFor(s *Server, key string) string {
	const script = `local info = redis.pcall('INFO', 'replication')
		return type(info) == 'string' and string.match(info, 'master_replid:(........)') or '-'`
	identity, err := s.Admin.Eval(context.Background(), script, []string{key}).Text()
	require.NoError(s.T, err)
	return identity
}

// ShopWithVersion1 returns a shop whose Redis holds the fixture.
func ShopWithVersion1(t *testing.T) *Shop {
	ctx, s := t.Context(), NewShop(t, FormatLimits...)
	for key, k := range FormatFixture(t) {
		if k.Fields == nil {
			require.NoError(t, s.Admin.Set(ctx, key, k.Value, 0).Err())
		}
		for field, value := range k.Fields {
			if rest, ok := strings.CutPrefix(value, "-"); ok {
				value = IdentityFor(s.Server, key) + rest
			}
			require.NoError(t, s.Admin.HSet(ctx, key, field, value).Err())
		}
		require.NoError(t, s.Admin.PExpire(ctx, key, time.Duration(k.TTL)*time.Millisecond).Err())
	}
	return s
}

const AcmePrefix = "rc1:{shop:acme}:"

func PurgeAcme(t *testing.T, client redis.UniversalClient) {
	t.Helper()
	require.NoError(t, rediscaps.PurgeTenant(t.Context(), client, "shop", "acme"))
}

// AddAcmeKeys gives acme enough keys for several pages of a scan.
func AddAcmeKeys(t *testing.T, client redis.UniversalClient) {
	t.Helper()
	var pairs []any
	for i := range 5000 {
		pairs = append(pairs, AcmePrefix+"e:users:"+strconv.Itoa(i), "x")
	}
	require.NoError(t, client.MSet(t.Context(), pairs...).Err())
}
