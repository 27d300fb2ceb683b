package rediscaps_test

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestASizeOfExactlyMaxPassesAndOneMoreFails(t *testing.T) {
	t.Parallel()
	for _, most := range []int64{0, 10, rediscaps.MaxAmount} {
		s := rig.NewServer(t)
		for _, p := range []*rig.SizeProcess{rig.StartSizes(s, nil, rig.UploadLimit(most)), rig.NewSizePlan(most).Start(s)} {
			assert.Equal(t, most, p.Largest(rig.Acme))
			assert.NoError(t, p.CheckSize(0))
			assert.NoError(t, p.CheckSize(most))
			key := rediscaps.Key{Namespace: "shop", Limit: "upload", Tenant: "acme"}
			assert.Equal(t, &rediscaps.SizeError{Key: key, Max: most, Size: most + 1}, p.CheckSize(most+1))
			assert.ErrorIs(t, p.CheckSize(rediscaps.Unlimited), rediscaps.ErrTooLarge)
		}
	}
}

func TestAnUnlimitedSizeAllowsAnything(t *testing.T) {
	t.Parallel()
	p := rig.NewSizePlan(rediscaps.Unlimited).Start(rig.NewServer(t))
	assert.Equal(t, rediscaps.Unlimited, p.Largest(rig.Acme))
	assert.NoError(t, p.CheckSize(rediscaps.Unlimited))
}

func TestAFixedSizeLimitNeedsNoRedis(t *testing.T) {
	t.Parallel()
	p := rig.StartSizes(rig.NewServer(t), nil, rig.UploadLimit(10))
	assert.Empty(t, p.During(func() {
		assert.ErrorIs(t, p.CheckSize(11), rediscaps.ErrTooLarge)
		require.NoError(t, p.SetLimits([]rediscaps.Limit{rig.UploadLimit(11)}))
		assert.NoError(t, p.CheckSize(11))
		assert.NoError(t, p.Refresh(t.Context(), rig.Acme))
	}))
	assert.Equal(t, []rediscaps.Limit{rig.UploadLimit(11)}, p.Limits())
}

func TestASizeLimitIsCachedForAllProcesses(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), rig.NewSizePlan(10)
	processes := []*rig.SizeProcess{plan.Start(s), plan.Start(s)}
	for _, err := range rig.Together(50, func(i int) error { return processes[i%2].CheckSize(10) }) {
		assert.NoError(t, err)
	}
	p := processes[0]
	assert.Equal(t, [][]string{{"read"}}, p.During(func() { assert.ErrorIs(t, p.CheckSize(11), rediscaps.ErrTooLarge) }))
	assert.EqualValues(t, 1, plan.Calls.Load())

	keys := s.Keys()
	require.Len(t, keys, 1)
	assert.Positive(t, s.Admin.PTTL(t.Context(), keys[0]).Val())
}

func TestAChangedSizeLimitHoldsAfterItsTimeOrARefresh(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), rig.NewSizePlan(10)
	p := plan.Start(s)
	require.NoError(t, p.CheckSize(10))

	plan.Most.Store(20)
	assert.ErrorIs(t, p.CheckSize(20), rediscaps.ErrTooLarge)
	s.Advance(rig.SizeRecheck)
	assert.NoError(t, p.CheckSize(20), "raised")

	plan.Most.Store(5)
	s.Advance(rig.SizeRecheck)
	assert.NoError(t, p.CheckSize(20))
	s.Advance(rig.SizeRefresh)
	assert.ErrorIs(t, p.CheckSize(20), rediscaps.ErrTooLarge, "lowered")

	for _, most := range []int64{rediscaps.Unlimited, 7} {
		plan.Most.Store(most)
		require.NoError(t, plan.Start(s).Refresh(t.Context(), rig.Acme))
		assert.Equal(t, most, p.Largest(rig.Acme))
	}
	plan.Most.Store(8)
	s.Advance(rig.SizeRecheck)
	assert.EqualValues(t, 8, p.Largest(rig.Acme), "Max's caller may refuse by it")
}

func TestMaxFuncGivesTheSizeWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	plan := rig.NewSizePlan(10)
	p := plan.Start(rig.NewServer(t))
	p.SetDown(true)
	assert.NoError(t, p.CheckSize(10))
	assert.ErrorIs(t, p.CheckSize(11), rediscaps.ErrTooLarge)
	assert.EqualValues(t, 10, p.Largest(rig.Acme))
	assert.Len(t, p.Events.Of(rediscaps.OpCheck, rediscaps.OutcomeFallback), 2)

	plan.Broken.Store(true)
	_, fromMax := p.Max(t.Context(), rig.Acme)
	_, fromReader := p.Reader(t.Context(), rig.Acme, strings.NewReader(""))
	for _, err := range []error{p.CheckSize(0), fromMax, fromReader} {
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, rig.ErrDatabase)
		assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
	}
}

func TestAnOldSizeLimitStaysInForceWhileMaxFuncFails(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), rig.NewSizePlan(10)
	p := plan.Start(s)
	require.NoError(t, p.CheckSize(10))
	plan.Broken.Store(true)
	s.Advance(rig.SizeRefresh)
	assert.NoError(t, p.CheckSize(10))
	assert.ErrorIs(t, p.CheckSize(11), rediscaps.ErrTooLarge)
	assert.ErrorIs(t, p.Check(t.Context(), rediscaps.For("unknown"), 0), rediscaps.ErrUnavailable)
}

func TestASizeLimitIsCachedForEachVariableOrForAllTenants(t *testing.T) {
	t.Parallel()
	var calls atomic.Int64
	maxOf := func(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
		calls.Add(1)
		if key.Value("user") == "ann" {
			return 100, nil
		}
		return limit.Max, nil
	}
	p := rig.StartSizes(rig.NewServer(t), maxOf, rig.SplitBy(rig.UploadLimit(10), "user"), rig.AsGlobal(rig.CapNamed("any", 50)))
	for range 2 {
		assert.EqualValues(t, 50, p.Largest(rig.Acme.With("user", "ann")))
		assert.EqualValues(t, 10, p.Largest(rig.Acme.With("user", "bob")))
		assert.EqualValues(t, 50, p.Largest(rediscaps.For("globex").With("user", "ann")))
	}
	assert.EqualValues(t, 4, calls.Load(), "three users, and the global limit once")
}

func TestTheLeastSizeLimitThatAppliesDecides(t *testing.T) {
	t.Parallel()
	avatars := rediscaps.Limit{
		Namespace: "shop", Name: "avatar", Max: 5, Conditions: []rediscaps.Condition{rediscaps.Equals("kind", "avatar")},
	}
	trial := rediscaps.Limit{Namespace: "shop", Name: "trial", Max: 2, Shadow: true}
	asDefined := func(_ context.Context, _ rediscaps.Key, limit rediscaps.Limit) (int64, error) { return limit.Max, nil }
	for _, maxOf := range []rediscaps.MaxFunc{nil, asDefined} {
		p := rig.StartSizes(rig.NewServer(t), maxOf, rig.UploadLimit(10), avatars, trial)
		avatar, video := rig.Acme.With("kind", "avatar"), rig.Acme.With("kind", "video")
		assert.EqualValues(t, 5, p.Largest(avatar))
		assert.EqualValues(t, 10, p.Largest(video))
		assert.ErrorContains(t, p.Check(t.Context(), avatar, 11), `"avatar"`)
		assert.ErrorIs(t, p.CheckSize(1), rediscaps.ErrConfig, "the attribute is missing")

		assert.NoError(t, p.Check(t.Context(), video, 10))
		shadowed := p.Events.Of(rediscaps.OpCheck, rediscaps.OutcomeShadowRefused)
		require.Len(t, shadowed, 1)
		assert.Equal(t, "trial", shadowed[0].Counter.Key.Limit)
		assert.Equal(t, rediscaps.StoreSize, shadowed[0].Store)
		assert.EqualValues(t, 10, shadowed[0].Amount)
	}
	assert.Equal(t, rediscaps.Unlimited, rig.StartSizes(rig.NewServer(t), nil, avatars).Largest(rig.Acme.With("kind", "video")))
}

func TestASizeLimitSharesNothingWithACountOfTheSameName(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.UploadLimit(1))
	counts, sizes := s.Start(s.WithPlans), rig.NewSizePlan(10).Start(s.Server)
	assert.NoError(t, sizes.CheckSize(10))
	counts.MustCreate(rig.Acme, 1)
	counts.MustRefuse(rig.Acme)
	assert.EqualValues(t, 10, sizes.Largest(rig.Acme))
}

func TestBadSizeCallsAreRefused(t *testing.T) {
	t.Parallel()
	p := rig.NewSizePlan(-1).Start(rig.NewServer(t))
	assert.ErrorIs(t, p.CheckSize(-1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.Check(t.Context(), rediscaps.For(""), 1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.CheckSize(1), rediscaps.ErrConfig, "MaxFunc's result is negative")
	_, err := p.Reader(t.Context(), rig.Acme, nil)
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
}

func TestABadSizeConfigNamesItsField(t *testing.T) {
	t.Parallel()
	client := rig.NewServer(t).Dial()
	for field, spoil := range map[string]func(*rediscaps.SizeConfig){
		"Limits":       func(cfg *rediscaps.SizeConfig) { cfg.Limits = nil },
		"Max":          func(cfg *rediscaps.SizeConfig) { cfg.Limits[0].Max = -1 },
		"Window":       func(cfg *rediscaps.SizeConfig) { cfg.Limits[0].Window = time.Minute },
		"FailOpen":     func(cfg *rediscaps.SizeConfig) { cfg.Limits[0].FailOpen = true },
		"RefreshEvery": func(cfg *rediscaps.SizeConfig) { cfg.RefreshEvery = 60 },
		"MaxCallbacks": func(cfg *rediscaps.SizeConfig) { cfg.MaxCallbacks = -1 },
	} {
		cfg := rediscaps.SizeConfig{Limits: []rediscaps.Limit{rig.UploadLimit(1)}}
		spoil(&cfg)
		_, err := rediscaps.NewSizeLimiter(client, cfg)
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
	ring := redis.NewRing(&redis.RingOptions{})
	defer func() { _ = ring.Close() }()
	_, err := rediscaps.NewSizeLimiter(ring, rediscaps.SizeConfig{Limits: []rediscaps.Limit{rig.UploadLimit(1)}})
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
}

func TestSizeLimitsHavePlans(t *testing.T) {
	t.Parallel()
	cfg := rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{rig.ForPro(rig.UploadLimit(10), 500), rig.CapNamed("ceiling", 100)}, PlanFunc: rig.PlansOf("acme", "pro").PlanFunc, Timeout: rig.Patience,
	}
	local, err := rediscaps.NewLocalSizeLimiter(cfg)
	require.NoError(t, err)
	shared, err := rediscaps.NewSizeLimiter(rig.NewServer(t).Connect().Client, cfg)
	require.NoError(t, err)
	for _, sizes := range []*rediscaps.SizeLimiter{local, shared} {
		require.NoError(t, sizes.Check(t.Context(), rig.Acme, 100))
		require.ErrorContains(t, sizes.Check(t.Context(), rig.Acme, 101), "the most is 100")
		require.ErrorContains(t, sizes.Check(t.Context(), rediscaps.For("other"), 11), "the most is 10")
		require.NoError(t, sizes.SetLimits([]rediscaps.Limit{rig.ForPro(rig.UploadLimit(10), 50)}))
		require.ErrorContains(t, sizes.Check(t.Context(), rig.Acme, 51), "the most is 50")
	}
}
