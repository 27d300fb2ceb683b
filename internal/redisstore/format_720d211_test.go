package redisstore_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// testdata/format-720d211.json is what testdata/writer left in a real server, run
// at that release. The settings here are the writer's.

const (
	sampleLease = time.Hour
	sampleDay   = 24 * time.Hour
)

type sampleFile struct {
	Server  string                   `json:"server"`
	SavedAt time.Time                `json:"saved_at"`
	Anchor  time.Time                `json:"anchor"`
	Keys    map[string]rig.StoredKey `json:"keys"`
}

type sampleUser struct {
	Name string
	Age  int
}

var (
	sampleLimits = [][]rediscaps.Limit{
		{rig.Projects(10), {Namespace: "shop", Name: "jobs", Max: 5, Concurrent: true}},
		{
			{Namespace: "api", Name: "daily", Max: 60, Window: sampleDay, Variables: []string{"user"}},
			{Namespace: "api", Name: "sliding", Max: 50, Window: sampleDay, Sliding: true},
			{Namespace: "api", Name: "everyone", Max: 900, Window: sampleDay, Global: true},
		},
		{
			{Namespace: "ai", Name: "tokens", Max: 1000, Period: rediscaps.Month},
			{
				Namespace: "ai", Name: "large models", Max: 500, Period: rediscaps.Month, Variables: []string{"user"},
				Conditions: []rediscaps.Condition{rediscaps.OneOf("model", "large", "huge")},
			},
		},
		{{Namespace: "billed", Name: "tokens", Max: 1000, Period: rediscaps.Week}},
		{
			{Namespace: "busy", Name: "rows", Max: 800},
			{Namespace: "busy", Name: "daily", Max: 800, Window: sampleDay},
			{Namespace: "busy", Name: "sliding", Max: 800, Window: sampleDay, Sliding: true},
		},
	}
	sampleCall = rig.Acme.With("user", "ann").With("model", "large")

	// sampleContents is all that the public API shows of the sample.
	sampleContents = map[string]string{
		"shop/acme/projects":   "4 used, 6 reserved of 20",
		"shop/acme/jobs":       "0 used, 6 reserved of 10",
		"vip reserves 1000":    "<nil>",
		"shop/vip/jobs":        "0 used, 1 reserved of 9223372036854775807",
		"shop/{büsy}/projects": "3 used, 0 reserved of 20",
		"shop/{büsy}/jobs":     "0 used, 0 reserved of 10",
		"api/acme/daily":       "11 used, 0 reserved of 60",
		"api/acme/sliding":     "11 used, 0 reserved of 50",
		"api//everyone":        "11 used, 0 reserved of 900",
		"ai/acme/tokens":       "160 used, 35 reserved of 1000",
		"ai/acme/large models": "60 used, 35 reserved of 500",
		"billed/acme/tokens":   "350 used, 0 reserved of 1000",
		"busy/acme/rows":       "4 used, 6 reserved of 800",
		"busy/acme/daily":      "8 used, 0 reserved of 800",
		"busy/acme/sliding":    "8 used, 0 reserved of 800",
		"upload, default 1000": "2000",
		"upload, default 3000": "6000",
		"user id/1":            "{Ann 41} <nil>",
		"user due":             "{Bob 52} <nil>",
		"user refreshing":      "{Cy 63} <nil>",
		"user gone":            "{ 0} " + rediscaps.ErrNotFound.Error(),
		"load due":             "ran", // It has no marker. The others are fresh, or in another process's hands.
	}
)

func readSampleFile(t *testing.T) (file sampleFile) {
	data, err := fs.ReadFile(rig.Module(), "testdata/format-720d211.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &file))
	return file
}

// sampleReader is a service on a Redis that holds the sample. Its callbacks know
// nothing of what the sample has, so all that it finds comes from Redis.
type sampleReader struct {
	*rig.Server
	limiters map[rediscaps.Namespace]*rediscaps.CountLimiter

	mu    sync.Mutex
	found map[string]string
}

// openSample stores the sample as if this server had been given it just now.
func openSample(t *testing.T, file sampleFile) *sampleReader {
	ctx, r := t.Context(), &sampleReader{
		Server: rig.NewServer(t), limiters: make(map[rediscaps.Namespace]*rediscaps.CountLimiter), found: make(map[string]string),
	}
	month := rig.MonthWithTimeLeft()
	shift := time.Since(file.SavedAt).Truncate(time.Second)
	for key, k := range file.Keys {
		moves := []string{file.Server, rig.IdentityFor(r.Server, key)}
		for i, boundary := range strings.Fields(k.Fields["period"]) {
			moved := month.AddDate(0, i, 0).UnixMilli()
			if strings.Contains(key, "{billed:") { // Its anchor moves too.
				stored, err := strconv.ParseInt(boundary, 10, 64)
				require.NoError(t, err)
				moved = stored + shift.Milliseconds()
			}
			moves = append(moves, boundary, strconv.FormatInt(moved, 10))
		}
		if k.Fields == nil {
			require.NoError(t, r.Admin.Set(ctx, key, k.Value, 0).Err())
		}
		for field, value := range k.Fields {
			require.NoError(t, r.Admin.HSet(ctx, key, field, strings.NewReplacer(moves...).Replace(value)).Err())
		}
		require.NoError(t, r.Admin.PExpire(ctx, key, time.Duration(k.TTL)*time.Millisecond).Err())
	}

	for _, limits := range sampleLimits {
		cfg := rediscaps.CountConfig{
			Limits: limits, Lease: sampleLease, RefreshEvery: 2 * sampleLease, RecheckAfter: sampleLease, Timeout: rig.Patience,
			Counter: func(context.Context, rediscaps.Key) (int64, error) { return 0, nil },
		}
		switch limits[0].Namespace {
		case "shop":
			cfg.MaxFunc = defaultPlan
		case "billed":
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return 0, nil }
			cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) { return file.Anchor.Add(shift), nil }
		}
		limiter, err := rediscaps.NewCountLimiter(r.Admin, cfg)
		require.NoError(t, err)
		r.limiters[limits[0].Namespace] = limiter
	}
	return r
}

func defaultPlan(_ context.Context, _ rediscaps.Key, limit rediscaps.Limit) (int64, error) {
	return limit.Max, nil
}

func (r *sampleReader) note(name, format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.found[name] = fmt.Sprintf(format, args...)
}

func (r *sampleReader) contents() map[string]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.found)
}

func (r *sampleReader) noteCounter(c rediscaps.Counter) {
	r.note(fmt.Sprintf("%s/%s/%s", c.Key.Namespace, c.Key.Tenant, c.Key.Limit), "%d used, %d reserved of %d", c.Used, c.Reserved, c.Max)
}

func (r *sampleReader) readCounters() {
	// Counters would recount these caps, after a release and a grant under no limit.
	for _, tenant := range []string{"acme", "vip"} {
		for c, err := range r.limiters["shop"].ListTenant(r.T.Context(), tenant) {
			require.NoError(r.T, err)
			r.noteCounter(c)
		}
	}
	_, err := r.limiters["shop"].Reserve(r.T.Context(), rediscaps.For("vip").N(1000))
	r.note("vip reserves 1000", "%v", err)

	for namespace, requests := range map[rediscaps.Namespace][]rediscaps.Request{
		"shop": {rediscaps.For("{büsy}")},
		"api":  {rig.Acme.With("user", "a:n n")}, "ai": {sampleCall}, "billed": {rig.Acme}, "busy": {rig.Acme},
	} {
		for _, req := range requests {
			counters, err := r.limiters[namespace].Counters(r.T.Context(), req)
			require.NoError(r.T, err)
			for _, c := range counters {
				r.noteCounter(c)
			}
		}
	}
}

func (r *sampleReader) readSizes() {
	for _, size := range []int64{1000, 3000} {
		sizes, err := rediscaps.NewSizeLimiter(r.Admin, rediscaps.SizeConfig{
			Limits: []rediscaps.Limit{rig.CapNamed("upload", size)}, MaxFunc: defaultPlan,
			RefreshEvery: 2 * sampleLease, RecheckAfter: sampleLease, Timeout: rig.Patience,
		})
		require.NoError(r.T, err)
		var refusal *rediscaps.SizeError
		require.ErrorAs(r.T, sizes.Check(r.T.Context(), rig.Acme, rediscaps.MaxAmount), &refusal)
		r.note(fmt.Sprint("upload, default ", size), "%d", refusal.Max)
	}
}

// readCache leaves loads running, which note themselves later.
func (r *sampleReader) readCache() {
	cache, err := rediscaps.NewHashStore[sampleUser](r.Admin, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: sampleDay, NotFoundTTL: sampleDay, RefreshAfter: 2 * sampleLease, Timeout: rig.Patience,
	})
	require.NoError(r.T, err)
	ctx := r.T.Context()
	get := func(id string) (sampleUser, error) {
		return cache.GetOrLoad(ctx, "acme", id, func(context.Context) (sampleUser, error) {
			r.note("load "+id, "ran")
			return sampleUser{}, rig.ErrDatabase
		})
	}
	go func() { _, _ = get("loading") }() // It waits for the load that the sample's writer began.
	for _, id := range []string{"id/1", "refreshing", "gone", "due"} {
		user, err := get(id)
		r.note("user "+id, "%v %v", user, err)
	}
}

func (r *sampleReader) readAll() {
	r.readCounters()
	r.readSizes()
	r.readCache()
	require.Eventually(r.T, func() bool { return r.contents()["load due"] != "" }, rig.Patience, time.Millisecond)
}

func TestWhat720d211StoredIsRead(t *testing.T) {
	t.Parallel()
	r := openSample(t, readSampleFile(t))
	r.readAll()
	assert.Equal(t, sampleContents, r.contents())
}

func TestEveryKeyThat720d211StoredShowsInWhatIsRead(t *testing.T) {
	t.Parallel()
	for _, key := range slices.Sorted(maps.Keys(readSampleFile(t).Keys)) {
		t.Run(key, func(t *testing.T) {
			t.Parallel()
			file := readSampleFile(t)
			delete(file.Keys, key)
			r := openSample(t, file)
			r.readAll()
			assert.Eventually(t, func() bool { return !maps.Equal(sampleContents, r.contents()) }, rig.Patience, time.Millisecond,
				"the same is read without this key")
		})
	}
}

func TestWhat720d211StoredIsListed(t *testing.T) {
	t.Parallel()
	r := openSample(t, readSampleFile(t))
	for _, limiter := range r.limiters {
		for c, err := range limiter.List(t.Context()) {
			require.NoError(t, err)
			r.noteCounter(c)
		}
	}
	counters := maps.Clone(sampleContents)
	maps.DeleteFunc(counters, func(_, value string) bool { return !strings.Contains(value, " reserved of ") })
	delete(counters, "shop/{büsy}/jobs") // Nothing is running.
	assert.Equal(t, counters, r.contents())
}

func TestWhat720d211StoredStillLimits(t *testing.T) {
	t.Parallel()
	ctx, r := t.Context(), openSample(t, readSampleFile(t))
	for _, c := range []struct {
		namespace rediscaps.Namespace
		req       rediscaps.Request
		room      int64
	}{{"api", rig.Acme.With("user", "a:n n"), 39}, {"ai", sampleCall, 405}, {"billed", rig.Acme, 650}} {
		limiter := r.limiters[c.namespace]
		require.ErrorIs(t, limiter.Spend(ctx, c.req.N(c.room+1)), rediscaps.ErrLimitExceeded, c.namespace)
		require.NoError(t, limiter.Spend(ctx, c.req.N(c.room)), c.namespace)
	}

	// The stored reservations, renewed or not, hold their room until their leases end.
	shop := r.limiters["shop"]
	_, err := shop.Reserve(ctx, rig.Acme.N(5))
	require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
	r.Advance(sampleLease + time.Second)
	require.NoError(t, shop.Do(ctx, rig.Acme.N(5), func(context.Context) error { return nil }))
	require.NoError(t, r.limiters["ai"].Spend(ctx, sampleCall.N(35)))
	require.ErrorIs(t, r.limiters["ai"].Spend(ctx, sampleCall), rediscaps.ErrLimitExceeded)
}

func TestABudgetThat720d211StoredKeepsItsUsageWhenItsConditionsAreEdited(t *testing.T) {
	t.Parallel()
	ctx, r := t.Context(), openSample(t, readSampleFile(t))
	ai := r.limiters["ai"]
	used := func() (used []int64) {
		counters, err := ai.Counters(ctx, sampleCall)
		require.NoError(t, err)
		for _, c := range counters {
			used = append(used, c.Used)
		}
		return used
	}
	require.NoError(t, ai.Spend(ctx, sampleCall.N(5)))

	stored, edited := ai.Limits(), ai.Limits()
	for i := range edited { // The first had no conditions.
		edited[i] = rig.OnlyIf(edited[i], rediscaps.OneOf("model", "large", "huge", "vast"))
	}
	require.NoError(t, ai.SetLimits(edited))
	assert.Equal(t, []int64{165, 65}, used())
	require.ErrorIs(t, ai.Spend(ctx, sampleCall.N(401)), rediscaps.ErrLimitExceeded, "35 are still reserved")
	require.NoError(t, ai.Spend(ctx, sampleCall.N(400)))

	// What was stored under the first conditions does not come back with them.
	require.NoError(t, ai.Reset(ctx, rediscaps.Key{Namespace: "ai", Limit: "large models", Tenant: "acme"}.With("user", "ann")))
	require.NoError(t, ai.SetLimits(stored))
	require.NoError(t, ai.Refresh(ctx, sampleCall))
	assert.Equal(t, []int64{565, 0}, used())
}
