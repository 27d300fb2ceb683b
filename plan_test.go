package rediscaps_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestAChangeOfPlanKeepsTheUsage(t *testing.T) {
	t.Parallel()
	ways := map[string]func(p *process, raised bool){
		"after Refresh in another process": func(p *process, _ bool) {
			require.NoError(p.shop.t, p.shop.start(p.shop.withPlans).Refresh(context.Background(), acme))
		},
		"in time": func(p *process, raised bool) {
			if raised {
				p.shop.advance(recheckAfter)
			} else {
				p.shop.advance(refreshEvery)
			}
		},
	}
	for name, takeEffect := range ways {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(2))
			p := s.start(s.withPlans)
			p.mustCreate(acme, 2)

			for _, step := range []struct {
				plan    int64
				raised  bool
				creates int
				used    int64 // at the refusal that follows, if one does
			}{
				{plan: 4, raised: true, creates: 2, used: 4},
				{plan: rediscaps.Unlimited, raised: true, creates: 3},
				{plan: 8, creates: 1, used: 8},
				{plan: 20, raised: true, creates: 1},
				{plan: 5, used: 9},
			} {
				s.setPlan("acme", step.plan)
				takeEffect(p, step.raised)
				p.mustCreate(acme, step.creates)
				if step.used > 0 {
					c := p.mustRefuse(acme).Counter
					require.Equal(t, []int64{step.plan, step.used}, []int64{c.Max, c.Used})
				}
			}
		})
	}
}

func withMax(limit int64) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Limits = []rediscaps.Limit{projects(limit)} }
}

func TestANewMaxHoldsAtOnceInTheProcessThatHasIt(t *testing.T) {
	t.Parallel()
	for _, dynamic := range []bool{false, true} {
		s := newShop(t, projects(5))
		start := func(limit int64) *process {
			if dynamic {
				return s.start(withMax(limit), s.withPlans)
			}
			return s.start(withMax(limit))
		}
		start(5).mustCreate(acme, 2)
		assert.EqualValues(t, 2, start(2).mustRefuse(acme).Counter.Max)
		start(rediscaps.Unlimited).mustCreate(acme, 3)
		assert.EqualValues(t, 5, start(5).mustRefuse(acme).Counter.Used, "unlimited creates are not forgotten")
		start(6).mustCreate(acme, 1)
	}
}

func TestAFailedUnlimitedCreateCostsNothingWhenTheLimitReturns(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	limited := s.start()
	limited.mustCreate(acme, 1)
	require.NoError(t, s.start(withMax(rediscaps.Unlimited)).mustReserve(acme).Cancel(t.Context()))
	limited.mustCreate(acme, 1)
}

func TestTwoDefaultsSideBySideDoNotRecountByTurns(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(50))
	old, next := s.start(s.withPlans), s.start(withMax(60), s.withPlans)
	for range 10 {
		old.mustCreate(acme, 1)
		next.mustCreate(acme, 1)
	}
	assert.Equal(t, []int64{30, 40}, []int64{old.available(acme), next.available(acme)})
	assert.Equal(t, 2, s.table.Calls())
}

func TestNumbersOutOfRangeFromCallbacksAreConfigErrors(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)
	for _, plan := range []int64{-1, rediscaps.MaxAmount + 1} {
		s.setPlan("acme", plan)
		s.advance(refreshEvery)
		err := p.create(acme)
		require.ErrorIs(t, err, rediscaps.ErrConfig, "even with an older limit to go by")
		require.ErrorContains(t, err, "use Unlimited")
		assert.Equal(t, http.StatusInternalServerError, rediscaps.StatusCode(err))
	}

	p = s.start(func(cfg *rediscaps.CountConfig) {
		cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { return -1, nil }
	})
	err := p.create(rediscaps.For("other"))
	require.ErrorIs(t, err, rediscaps.ErrConfig)
	require.ErrorContains(t, err, "Counter's result")
}

func TestMaxFuncCanAnswerWithAStatus(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(5)).start(func(cfg *rediscaps.CountConfig) {
		cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
			return 0, rediscaps.WithStatus(errDatabase, http.StatusNotFound)
		}
	})
	for _, down := range []bool{false, false, false, true} {
		p.setDown(down)
		err := p.create(acme)
		require.ErrorIs(t, err, errDatabase)
		require.NotErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.Equal(t, http.StatusNotFound, rediscaps.StatusCode(err))
	}
}

func TestRefreshDuringAnOutageTakesEffectAfterIt(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	cut, other := s.start(s.withPlans), s.start(s.withPlans)
	other.mustCreate(acme, 1)

	s.setPlan("acme", 1)
	cut.setDown(true)
	require.ErrorIs(t, cut.Refresh(t.Context(), acme), rediscaps.ErrUnavailable)
	assert.EqualValues(t, 4, other.available(acme))
	cut.setDown(false)
	eventually(t, "the new plan holds", func() bool { return other.available(acme) == 0 })
}
