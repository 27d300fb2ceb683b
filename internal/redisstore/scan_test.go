package redisstore_test

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// listingError returns the error that must be all that a listing yields.
func listingError(t *testing.T, counters iter.Seq2[rediscaps.Counter, error]) error {
	t.Helper()
	var errs []error
	for _, err := range counters {
		errs = append(errs, err)
	}
	require.Len(t, errs, 1)
	return errs[0]
}

func TestListYieldsTheLiveCounters(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.SplitBy(rig.Projects(5), "user"), rig.AsGlobal(rig.CapNamed("all", 9)), rig.AsShadow(rig.Hourly(9)), rig.CapNamed("free", rediscaps.Unlimited))
	p, ann := s.Start(), rig.Acme.With("user", "ann")
	p.MustCreate(ann, 3)
	p.MustDelete(ann)
	p.MustReserve(rig.Acme.With("user", "bob"))
	p.MustCreate(rediscaps.For("other").With("user", "ann"), 1)
	before, calls := s.Hashes(), s.Table.Calls()

	want := map[rediscaps.Key]int64{
		rig.ShopKey("projects", "acme").With("user", "ann"): 2,
		rig.ShopKey("projects", "acme").With("user", "bob"): 1,
		rig.ShopKey("hourly", "acme"):                       4,
	}
	assert.Equal(t, want, rig.ListedUse(t, p.ListTenant(t.Context(), "acme")))
	assert.Empty(t, rig.ListedUse(t, p.ListTenant(t.Context(), "nobody")))

	want[rig.ShopKey("projects", "other").With("user", "ann")] = 1
	want[rig.ShopKey("hourly", "other")] = 1
	want[rig.ShopKey("all", "")] = 4
	assert.Equal(t, want, rig.ListedUse(t, p.List(t.Context())))
	assert.Equal(t, before, s.Hashes(), "listing writes nothing")
	assert.Equal(t, calls, s.Table.Calls())
}

func TestListHasEachTenantsOwnMax(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	s.SetPlan("acme", 7)
	s.SetPlan("boundless", rediscaps.Unlimited)
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 2)
	p.MustReserve(rig.Acme)
	p.MustCreate(rediscaps.For("boundless"), 1)

	var counters []rediscaps.Counter
	for c, err := range p.List(t.Context()) {
		require.NoError(t, err)
		counters = append(counters, c)
	}
	assert.Equal(t, []rediscaps.Counter{{Key: rig.ShopKey("projects", "acme"), Max: 7, Used: 2, Reserved: 1}}, counters)
}

func TestExpiredWindowsAreNotListed(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 3, func(t *testing.T, p *rig.Process) {
		p.MustCreate(rig.Acme, 2)
		p.Shop.Advance(59 * time.Minute)
		assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("hourly", "acme"): 2}, rig.ListedUse(t, p.List(t.Context())))
		p.Shop.Advance(time.Minute)
		assert.Empty(t, rig.ListedUse(t, p.List(t.Context())))
	})
}

func TestListPassesOverWhatIsNotItsOwn(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5), rig.Hourly(5))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	mine := s.Keys()[1]
	for _, key := range []string{mine + ":junk", mine + ":user=ann", "rc1:{shop:acme}:c:", "rc1:{shop:%}:c:projects:0"} {
		require.NoError(t, s.Admin.HSet(t.Context(), key, s.Hashes()[mine]).Err())
	}
	require.NoError(t, s.Admin.Set(t.Context(), "rc1:{shop:broken"+mine[len("rc1:{shop:acme"):], "text", time.Hour).Err())

	neighbour := s.Start()
	neighbour.MustSetLimits(rediscaps.Limit{Namespace: "shop:acme", Name: "projects", Max: 5})
	neighbour.MustCreate(rediscaps.For("neighbour"), 1)
	neighbour.MustSetLimits(rig.CapNamed("removed", 5), rig.OnlyIf(rig.Projects(5), rediscaps.Has("gpu")))
	neighbour.MustCreate(rig.Acme.With("gpu", "1").N(3), 1)

	count := 0
	for _, err := range p.List(t.Context()) {
		require.NoError(t, err)
		count++
	}
	assert.Equal(t, 2, count)
	assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("projects", "acme"): 1, rig.ShopKey("hourly", "acme"): 1}, rig.ListedUse(t, p.List(t.Context())))
}

func TestListTenantTakesNoNameForAPattern(t *testing.T) {
	t.Parallel()
	tenants := []string{"a", "ab", "*", "a*", "?", "[a]", `\a`, "a b", "a+b", "a.b", "}", "{a}", "a}:c:hourly", "\xff"}
	p := rig.NewShop(t, rig.Hourly(5)).Start()
	for _, tenant := range tenants {
		p.MustCreate(rediscaps.For(tenant), 1)
	}
	for _, tenant := range tenants {
		assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("hourly", tenant): 1}, rig.ListedUse(t, p.ListTenant(t.Context(), tenant)))
	}
}

func TestListWalksManyPagesAndStopsWhenTold(t *testing.T) {
	t.Parallel()
	const tenants = 1700 // More than one SCAN returns, on each node of a Cluster too.
	p := rig.NewShop(t, rig.Hourly(5)).Start()
	require.Equal(t, tenants, rig.Granted(t, rig.Together(tenants, func(i int) error { return p.Create(rediscaps.For(fmt.Sprint(i))) })))
	assert.Len(t, rig.ListedUse(t, p.List(t.Context())), tenants)

	reads := func(f func()) int {
		return len(slices.DeleteFunc(slices.Concat(p.During(f)...), func(step string) bool { return step != "read" }))
	}
	assert.LessOrEqual(t, reads(func() {
		for _, err := range p.List(t.Context()) {
			require.NoError(t, err)
			break
		}
	}), 128)
}

func TestAListingEndsWithItsError(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Hourly(5)).Start()
	p.MustCreate(rig.Acme, 1)
	require.ErrorIs(t, listingError(t, p.ListTenant(t.Context(), "")), rediscaps.ErrInvalid)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, listingError(t, p.List(cancelled)), context.Canceled)

	p.SetDown(true)
	require.ErrorIs(t, listingError(t, p.List(t.Context())), rediscaps.ErrUnavailable)
}

func TestListNeverShowsOneNodeAsTheWholeCluster(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(5))
	s.Start().MustCreate(rig.Acme, 1)
	wrapped, err := rediscaps.NewCountLimiter(struct{ redis.UniversalClient }{s.Dial()}, rediscaps.CountConfig{Limits: s.Limits, Timeout: rig.Patience})
	require.NoError(t, err)
	if rig.OnCluster() {
		require.ErrorIs(t, listingError(t, wrapped.List(t.Context())), rediscaps.ErrConfig)
	} else {
		assert.Len(t, rig.ListedUse(t, wrapped.List(t.Context())), 1)
	}
}
