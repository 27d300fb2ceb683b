package rediscaps_test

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
)

// listedUse returns what a listing says is used or reserved, by key.
func listedUse(t *testing.T, counters iter.Seq2[rediscaps.Counter, error]) map[rediscaps.Key]int64 {
	t.Helper()
	use := make(map[rediscaps.Key]int64)
	for c, err := range counters {
		require.NoError(t, err)
		use[c.Key] = c.Used + c.Reserved
	}
	return use
}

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
	s := newShop(t, splitBy(projects(5), "user"), asGlobal(capNamed("all", 9)), asShadow(hourly(9)), capNamed("free", rediscaps.Unlimited))
	p, ann := s.start(), acme.With("user", "ann")
	p.mustCreate(ann, 3)
	p.mustDelete(ann)
	p.mustReserve(acme.With("user", "bob"))
	p.mustCreate(rediscaps.For("other").With("user", "ann"), 1)
	before, calls := s.hashes(), s.table.Calls()

	want := map[rediscaps.Key]int64{
		shopKey("projects", "acme").With("user", "ann"): 2,
		shopKey("projects", "acme").With("user", "bob"): 1,
		shopKey("hourly", "acme"):                       4,
	}
	assert.Equal(t, want, listedUse(t, p.ListTenant(t.Context(), "acme")))
	assert.Empty(t, listedUse(t, p.ListTenant(t.Context(), "nobody")))

	want[shopKey("projects", "other").With("user", "ann")] = 1
	want[shopKey("hourly", "other")] = 1
	want[shopKey("all", "")] = 4
	assert.Equal(t, want, listedUse(t, p.List(t.Context())))
	assert.Equal(t, before, s.hashes(), "listing writes nothing")
	assert.Equal(t, calls, s.table.Calls())
}

func TestListHasEachTenantsOwnMax(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	s.setPlan("acme", 7)
	s.setPlan("boundless", rediscaps.Unlimited)
	p := s.start(s.withPlans)
	p.mustCreate(acme, 2)
	p.mustReserve(acme)
	p.mustCreate(rediscaps.For("boundless"), 1)

	var counters []rediscaps.Counter
	for c, err := range p.List(t.Context()) {
		require.NoError(t, err)
		counters = append(counters, c)
	}
	assert.Equal(t, []rediscaps.Counter{{Key: shopKey("projects", "acme"), Max: 7, Used: 2, Reserved: 1}}, counters)
}

func TestExpiredWindowsAreNotListed(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 3, func(t *testing.T, p *process) {
		p.mustCreate(acme, 2)
		p.shop.advance(59 * time.Minute)
		assert.Equal(t, map[rediscaps.Key]int64{shopKey("hourly", "acme"): 2}, listedUse(t, p.List(t.Context())))
		p.shop.advance(time.Minute)
		assert.Empty(t, listedUse(t, p.List(t.Context())))
	})
}

func TestListPassesOverWhatIsNotItsOwn(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5), hourly(5))
	p := s.start()
	p.mustCreate(acme, 1)
	mine := s.keys()[1]
	for _, key := range []string{mine + ":junk", mine + ":user=ann", "rc1:{shop:acme}:c:", "rc1:{shop:%}:c:projects:0"} {
		require.NoError(t, s.admin.HSet(t.Context(), key, s.hashes()[mine]).Err())
	}
	require.NoError(t, s.admin.Set(t.Context(), "rc1:{shop:broken"+mine[len("rc1:{shop:acme"):], "text", time.Hour).Err())

	neighbour := s.start()
	neighbour.mustSetLimits(rediscaps.Limit{Namespace: "shop:acme", Name: "projects", Max: 5})
	neighbour.mustCreate(rediscaps.For("neighbour"), 1)
	neighbour.mustSetLimits(capNamed("removed", 5), onlyIf(projects(5), rediscaps.Has("gpu")))
	neighbour.mustCreate(acme.With("gpu", "1").N(3), 1)

	count := 0
	for _, err := range p.List(t.Context()) {
		require.NoError(t, err)
		count++
	}
	assert.Equal(t, 2, count)
	assert.Equal(t, map[rediscaps.Key]int64{shopKey("projects", "acme"): 1, shopKey("hourly", "acme"): 1}, listedUse(t, p.List(t.Context())))
}

func TestListTenantTakesNoNameForAPattern(t *testing.T) {
	t.Parallel()
	tenants := []string{"a", "ab", "*", "a*", "?", "[a]", `\a`, "a b", "a+b", "a.b", "}", "{a}", "a}:c:hourly", "\xff"}
	p := newShop(t, hourly(5)).start()
	for _, tenant := range tenants {
		p.mustCreate(rediscaps.For(tenant), 1)
	}
	for _, tenant := range tenants {
		assert.Equal(t, map[rediscaps.Key]int64{shopKey("hourly", tenant): 1}, listedUse(t, p.ListTenant(t.Context(), tenant)))
	}
}

func TestListWalksManyPagesAndStopsWhenTold(t *testing.T) {
	t.Parallel()
	const tenants = 1700 // More than one SCAN returns, on each node of a Cluster too.
	p := newShop(t, hourly(5)).start()
	require.Equal(t, tenants, granted(t, together(tenants, func(i int) error { return p.create(rediscaps.For(fmt.Sprint(i))) })))
	assert.Len(t, listedUse(t, p.List(t.Context())), tenants)

	reads := func(f func()) int {
		return len(slices.DeleteFunc(slices.Concat(p.during(f)...), func(step string) bool { return step != "read" }))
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
	p := newShop(t, hourly(5)).start()
	p.mustCreate(acme, 1)
	require.ErrorIs(t, listingError(t, p.ListTenant(t.Context(), "")), rediscaps.ErrInvalid)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, listingError(t, p.List(cancelled)), context.Canceled)

	p.setDown(true)
	require.ErrorIs(t, listingError(t, p.List(t.Context())), rediscaps.ErrUnavailable)
}

func TestListNeverShowsOneNodeAsTheWholeCluster(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(5))
	s.start().mustCreate(acme, 1)
	wrapped, err := rediscaps.NewCountLimiter(struct{ redis.UniversalClient }{s.dial()}, rediscaps.CountConfig{Limits: s.limits, Timeout: patience})
	require.NoError(t, err)
	if onCluster() {
		require.ErrorIs(t, listingError(t, wrapped.List(t.Context())), rediscaps.ErrConfig)
	} else {
		assert.Len(t, listedUse(t, wrapped.List(t.Context())), 1)
	}
}
