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
)

func uploadLimit(limit int64) rediscaps.Limit { return capNamed("upload", limit) }

// sizeProcess is one SizeLimiter with its own client.
type sizeProcess struct {
	*rediscaps.SizeLimiter
	*wire
	t      testing.TB
	events *events
}

func startSizes(s *server, maxOf rediscaps.MaxFunc, limits ...rediscaps.Limit) *sizeProcess {
	s.t.Helper()
	p := &sizeProcess{wire: s.connect(), t: s.t, events: new(events)}
	var err error
	p.SizeLimiter, err = rediscaps.NewSizeLimiter(p.client, rediscaps.SizeConfig{
		Limits: limits, MaxFunc: maxOf, Timeout: patience, Observer: p.events.observe,
		RecheckAfter: sizeRecheck, RefreshEvery: sizeRefresh,
	})
	require.NoError(s.t, err)
	return p
}

// They are long, so that real time does not reach them.
const (
	sizeRecheck = 5 * time.Minute
	sizeRefresh = time.Hour
)

func (p *sizeProcess) check(size int64) error { return p.Check(p.t.Context(), acme, size) }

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
		return 0, errDatabase
	}
	return plan.most.Load(), nil
}

func (plan *sizePlan) start(s *server) *sizeProcess { return startSizes(s, plan.maxOf, uploadLimit(1)) }

func TestASizeOfExactlyMaxPassesAndOneMoreFails(t *testing.T) {
	t.Parallel()
	for _, most := range []int64{0, 10, rediscaps.MaxAmount} {
		s := newServer(t)
		for _, p := range []*sizeProcess{startSizes(s, nil, uploadLimit(most)), newSizePlan(most).start(s)} {
			assert.Equal(t, most, p.largest(acme))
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
	p := newSizePlan(rediscaps.Unlimited).start(newServer(t))
	assert.Equal(t, rediscaps.Unlimited, p.largest(acme))
	assert.NoError(t, p.check(rediscaps.Unlimited))
}

func TestAFixedSizeLimitNeedsNoRedis(t *testing.T) {
	t.Parallel()
	p := startSizes(newServer(t), nil, uploadLimit(10))
	assert.Empty(t, p.during(func() {
		assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge)
		require.NoError(t, p.SetLimits([]rediscaps.Limit{uploadLimit(11)}))
		assert.NoError(t, p.check(11))
		assert.NoError(t, p.Refresh(t.Context(), acme))
	}))
	assert.Equal(t, []rediscaps.Limit{uploadLimit(11)}, p.Limits())
}

func TestASizeLimitIsCachedForAllProcesses(t *testing.T) {
	t.Parallel()
	s, plan := newServer(t), newSizePlan(10)
	processes := []*sizeProcess{plan.start(s), plan.start(s)}
	for _, err := range together(50, func(i int) error { return processes[i%2].check(10) }) {
		assert.NoError(t, err)
	}
	p := processes[0]
	assert.Equal(t, [][]string{{"read"}}, p.during(func() { assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge) }))
	assert.EqualValues(t, 1, plan.calls.Load())

	keys := s.keys()
	require.Len(t, keys, 1)
	assert.Positive(t, s.admin.PTTL(t.Context(), keys[0]).Val())
}

func TestAChangedSizeLimitHoldsAfterItsTimeOrARefresh(t *testing.T) {
	t.Parallel()
	s, plan := newServer(t), newSizePlan(10)
	p := plan.start(s)
	require.NoError(t, p.check(10))

	plan.most.Store(20)
	assert.ErrorIs(t, p.check(20), rediscaps.ErrTooLarge)
	s.advance(sizeRecheck)
	assert.NoError(t, p.check(20), "raised")

	plan.most.Store(5)
	s.advance(sizeRecheck)
	assert.NoError(t, p.check(20))
	s.advance(sizeRefresh)
	assert.ErrorIs(t, p.check(20), rediscaps.ErrTooLarge, "lowered")

	for _, most := range []int64{rediscaps.Unlimited, 7} {
		plan.most.Store(most)
		require.NoError(t, plan.start(s).Refresh(t.Context(), acme))
		assert.Equal(t, most, p.largest(acme))
	}
	plan.most.Store(8)
	s.advance(sizeRecheck)
	assert.EqualValues(t, 8, p.largest(acme), "Max's caller may refuse by it")
}

func TestMaxFuncGivesTheSizeWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	plan := newSizePlan(10)
	p := plan.start(newServer(t))
	p.setDown(true)
	assert.NoError(t, p.check(10))
	assert.ErrorIs(t, p.check(11), rediscaps.ErrTooLarge)
	assert.EqualValues(t, 10, p.largest(acme))
	assert.Len(t, p.events.of(rediscaps.OpCheck, rediscaps.OutcomeFallback), 2)

	plan.broken.Store(true)
	_, fromMax := p.Max(t.Context(), acme)
	_, fromReader := p.Reader(t.Context(), acme, strings.NewReader(""))
	for _, err := range []error{p.check(0), fromMax, fromReader} {
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, errDatabase)
		assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
	}
}

func TestAnOldSizeLimitStaysInForceWhileMaxFuncFails(t *testing.T) {
	t.Parallel()
	s, plan := newServer(t), newSizePlan(10)
	p := plan.start(s)
	require.NoError(t, p.check(10))
	plan.broken.Store(true)
	s.advance(sizeRefresh)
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
	p := startSizes(newServer(t), maxOf, splitBy(uploadLimit(10), "user"), asGlobal(capNamed("any", 50)))
	for range 2 {
		assert.EqualValues(t, 50, p.largest(acme.With("user", "ann")))
		assert.EqualValues(t, 10, p.largest(acme.With("user", "bob")))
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
		p := startSizes(newServer(t), maxOf, uploadLimit(10), avatars, trial)
		avatar, video := acme.With("kind", "avatar"), acme.With("kind", "video")
		assert.EqualValues(t, 5, p.largest(avatar))
		assert.EqualValues(t, 10, p.largest(video))
		assert.ErrorContains(t, p.Check(t.Context(), avatar, 11), `"avatar"`)
		assert.ErrorIs(t, p.check(1), rediscaps.ErrConfig, "the attribute is missing")

		assert.NoError(t, p.Check(t.Context(), video, 10))
		shadowed := p.events.of(rediscaps.OpCheck, rediscaps.OutcomeShadowRefused)
		require.Len(t, shadowed, 1)
		assert.Equal(t, "trial", shadowed[0].Counter.Key.Limit)
		assert.Equal(t, rediscaps.StoreSize, shadowed[0].Store)
		assert.EqualValues(t, 10, shadowed[0].Amount)
	}
	assert.Equal(t, rediscaps.Unlimited, startSizes(newServer(t), nil, avatars).largest(acme.With("kind", "video")))
}

func TestASizeLimitSharesNothingWithACountOfTheSameName(t *testing.T) {
	t.Parallel()
	s := newShop(t, uploadLimit(1))
	counts, sizes := s.start(s.withPlans), newSizePlan(10).start(s.server)
	assert.NoError(t, sizes.check(10))
	counts.mustCreate(acme, 1)
	counts.mustRefuse(acme)
	assert.EqualValues(t, 10, sizes.largest(acme))
}

func TestBadSizeCallsAreRefused(t *testing.T) {
	t.Parallel()
	p := newSizePlan(-1).start(newServer(t))
	assert.ErrorIs(t, p.check(-1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.Check(t.Context(), rediscaps.For(""), 1), rediscaps.ErrInvalid)
	assert.ErrorIs(t, p.check(1), rediscaps.ErrConfig, "MaxFunc's result is negative")
	_, err := p.Reader(t.Context(), acme, nil)
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
}

func TestABadSizeConfigNamesItsField(t *testing.T) {
	t.Parallel()
	client := newServer(t).dial()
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
