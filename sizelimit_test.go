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

func uploadLimit(limit int64) rediscaps.Limit { return rig.CapNamed("upload", limit) }

// sizeProcess is one SizeLimiter with its own client.
type sizeProcess struct {
	*rediscaps.SizeLimiter
	*rig.Wire
	t      testing.TB
	events *rig.Events
}

func startSizes(s *rig.Server, maxOf rediscaps.MaxFunc, limits ...rediscaps.Limit) *sizeProcess {
	s.T.Helper()
	p := &sizeProcess{Wire: s.Connect(), t: s.T, events: new(rig.Events)}
	var err error
	p.SizeLimiter, err = rediscaps.NewSizeLimiter(p.Client, rediscaps.SizeConfig{
		Limits: limits, MaxFunc: maxOf, Timeout: rig.Patience, Observer: p.events.Observe,
		RecheckAfter: sizeRecheck, RefreshEvery: sizeRefresh,
	})
	require.NoError(s.T, err)
	return p
}

// They are long, so that real time does not reach them.
const (
	sizeRecheck = 5 * time.Minute
	sizeRefresh = time.Hour
)

func (p *sizeProcess) check(size int64) error { return p.Check(p.t.Context(), rig.Acme, size) }

func (p *sizeProcess) largest(req rediscaps.Request) int64 {
	p.t.Helper()
	most, err := p.Max(p.t.Context(), req)
	require.NoError(p.t, err)
	return most
}

// sizePlan is the source of a MaxFunc.
type sizePlan struct {
	most, calls atomic.Int64
	broken      atomic.Bool
}

func newSizePlan(most int64) *sizePlan {
	plan := new(sizePlan)
	plan.most.Store(most)
	return plan
}

func (plan *sizePlan) maxOf(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
	plan.calls.Add(1)
	if plan.broken.Load() {
		return 0, rig.ErrDatabase
	}
	return plan.most.Load(), nil
}

func (plan *sizePlan) start(s *rig.Server) *sizeProcess {
	return startSizes(s, plan.maxOf, uploadLimit(1))
}

func TestASizeOfExactlyMaxPassesAndOneMoreFails(t *testing.T) {
	t.Parallel()
	for _, most := range []int64{0, 10, rediscaps.MaxAmount} {
		s := rig.NewServer(t)
		for _, p := range []*sizeProcess{startSizes(s, nil, uploadLimit(most)), newSizePlan(most).start(s)} {
			assert.Equal(t, most, p.largest(rig.Acme))
			assert.NoError(t, p.check(0))
			assert.NoError(t, p.check(most))
			key := rediscaps.Key{Namespace: "shop", Limit: "upload", Tenant: "acme"}
			assert.Equal(t, &rediscaps.SizeError{Key: key, Max: most, Size: most + 1}, p.check(most+1))
			assert.ErrorIs(t, p.check(rediscaps.Unlimited), rediscaps.ErrTooLarge)
		}
	}
}

func TestAnUnlimitedSizeAllowsAnything(t *testing.T) {
	t.Parallel()
	p := newSizePlan(rediscaps.Unlimited).start(rig.NewServer(t))
	assert.Equal(t, rediscaps.Unlimited, p.largest(rig.Acme))
	assert.NoError(t, p.check(rediscaps.Unlimited))
}

func TestAFixedSizeLimitNeedsNoRedis(t *testing.T) {
	t.Parallel()
	p := startSizes(rig.NewServer(t), nil, uploadLimit(10))
	assert.Empty(t, p.During(func() {
		assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge)
		require.NoError(t, p.SetLimits([]rediscaps.Limit{uploadLimit(11)}))
		assert.NoError(t, p.check(11))
		assert.NoError(t, p.Refresh(t.Context(), rig.Acme))
	}))
	assert.Equal(t, []rediscaps.Limit{uploadLimit(11)}, p.Limits())
}

func TestASizeLimitIsCachedForAllProcesses(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), newSizePlan(10)
	processes := []*sizeProcess{plan.start(s), plan.start(s)}
	for _, err := range rig.Together(50, func(i int) error { return processes[i%2].check(10) }) {
		assert.NoError(t, err)
	}
	p := processes[0]
	assert.Equal(t, [][]string{{"read"}}, p.During(func() { assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge) }))
	assert.EqualValues(t, 1, plan.calls.Load())

	keys := s.Keys()
	require.Len(t, keys, 1)
	assert.Positive(t, s.Admin.PTTL(t.Context(), keys[0]).Val())
}

func TestAChangedSizeLimitHoldsAfterItsTimeOrARefresh(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), newSizePlan(10)
	p := plan.start(s)
	require.NoError(t, p.check(10))

	plan.most.Store(20)
	assert.ErrorIs(t, p.check(20), rediscaps.ErrTooLarge)
	s.Advance(sizeRecheck)
	assert.NoError(t, p.check(20), "raised")

	plan.most.Store(5)
	s.Advance(sizeRecheck)
	assert.NoError(t, p.check(20))
	s.Advance(sizeRefresh)
	assert.ErrorIs(t, p.check(20), rediscaps.ErrTooLarge, "lowered")

	for _, most := range []int64{rediscaps.Unlimited, 7} {
		plan.most.Store(most)
		require.NoError(t, plan.start(s).Refresh(t.Context(), rig.Acme))
		assert.Equal(t, most, p.largest(rig.Acme))
	}
	plan.most.Store(8)
	s.Advance(sizeRecheck)
	assert.EqualValues(t, 8, p.largest(rig.Acme), "Max's caller may refuse by it")
}

func TestMaxFuncGivesTheSizeWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	plan := newSizePlan(10)
	p := plan.start(rig.NewServer(t))
	p.SetDown(true)
	assert.NoError(t, p.check(10))
	assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge)
	assert.EqualValues(t, 10, p.largest(rig.Acme))
	assert.Len(t, p.events.Of(rediscaps.OpCheck, rediscaps.OutcomeFallback), 2)

	plan.broken.Store(true)
	_, fromMax := p.Max(t.Context(), rig.Acme)
	_, fromReader := p.Reader(t.Context(), rig.Acme, strings.NewReader(""))
	for _, err := range []error{p.check(0), fromMax, fromReader} {
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, rig.ErrDatabase)
		assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
	}
}

func TestAnOldSizeLimitStaysInForceWhileMaxFuncFails(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), newSizePlan(10)
	p := plan.start(s)
	require.NoError(t, p.check(10))
	plan.broken.Store(true)
	s.Advance(sizeRefresh)
	assert.NoError(t, p.check(10))
	assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge)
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
	p := startSizes(rig.NewServer(t), maxOf, rig.SplitBy(uploadLimit(10), "user"), rig.AsGlobal(rig.CapNamed("any", 50)))
	for range 2 {
		assert.EqualValues(t, 50, p.largest(rig.Acme.With("user", "ann")))
		assert.EqualValues(t, 10, p.largest(rig.Acme.With("user", "bob")))
		assert.EqualValues(t, 50, p.largest(rediscaps.For("globex").With("user", "ann")))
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
		p := startSizes(rig.NewServer(t), maxOf, uploadLimit(10), avatars, trial)
		avatar, video := rig.Acme.With("kind", "avatar"), rig.Acme.With("kind", "video")
		assert.EqualValues(t, 5, p.largest(avatar))
		assert.EqualValues(t, 10, p.largest(video))
		assert.ErrorContains(t, p.Check(t.Context(), avatar, 11), `"avatar"`)
		assert.ErrorIs(t, p.check(1), rediscaps.ErrConfig, "the attribute is missing")

		assert.NoError(t, p.Check(t.Context(), video, 10))
		shadowed := p.events.Of(rediscaps.OpCheck, rediscaps.OutcomeShadowRefused)
		require.Len(t, shadowed, 1)
		assert.Equal(t, "trial", shadowed[0].Counter.Key.Limit)
		assert.Equal(t, rediscaps.StoreSize, shadowed[0].Store)
		assert.EqualValues(t, 10, shadowed[0].Amount)
	}
	assert.Equal(t, rediscaps.Unlimited, startSizes(rig.NewServer(t), nil, avatars).largest(rig.Acme.With("kind", "video")))
}

func TestASizeLimitSharesNothingWithACountOfTheSameName(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, uploadLimit(1))
	counts, sizes := s.Start(s.WithPlans), newSizePlan(10).start(s.Server)
	assert.NoError(t, sizes.check(10))
	counts.MustCreate(rig.Acme, 1)
	counts.MustRefuse(rig.Acme)
	assert.EqualValues(t, 10, sizes.largest(rig.Acme))
}

func TestBadSizeCallsAreRefused(t *testing.T) {
	t.Parallel()
	p := newSizePlan(-1).start(rig.NewServer(t))
	assert.ErrorIs(t, p.check(-1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.Check(t.Context(), rediscaps.For(""), 1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.check(1), rediscaps.ErrConfig, "MaxFunc's result is negative")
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
		cfg := rediscaps.SizeConfig{Limits: []rediscaps.Limit{uploadLimit(1)}}
		spoil(&cfg)
		_, err := rediscaps.NewSizeLimiter(client, cfg)
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
	ring := redis.NewRing(&redis.RingOptions{})
	defer func() { _ = ring.Close() }()
	_, err := rediscaps.NewSizeLimiter(ring, rediscaps.SizeConfig{Limits: []rediscaps.Limit{uploadLimit(1)}})
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
}
