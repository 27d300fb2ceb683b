package quota_test

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// slidingBucket is how late room may return to slidingHour.
const slidingBucket = time.Hour / 30

func TestASlidingLimitAllowsNoDoubleBurst(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.SlidingHour(60)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustCreate(rig.Acme, 1)
		g.Advance(time.Hour - 5*time.Minute)
		p.MustCreate(rig.Acme.N(59), 1)
		g.Advance(10 * time.Minute) // A fixed window would start again.
		p.MustCreate(rig.Acme, 1)
		refusal := p.MustRefuse(rig.Acme)
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.EqualValues(t, 60, refusal.Counter.Used)
		assert.Equal(t, time.Hour, refusal.Counter.Window)
	})
}

func TestSlidingRoomReturnsAfterTheWindowAndAtMostABucketLate(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.SlidingHour(5)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for range 4 { // Each round begins at another point of a bucket.
			p.MustCreate(rig.Acme.N(5), 1)
			g.Advance(time.Hour - time.Minute)
			assert.Zero(t, p.MustAvailable(rig.Acme))
			g.Advance(time.Minute + slidingBucket)
			assert.EqualValues(t, 5, p.MustAvailable(rig.Acme))
			g.Advance(25 * time.Second)
		}
	})
}

func TestASlidingRefusalSaysWhenItsAmountFits(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.SlidingHour(9)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for range 3 {
			p.MustCreate(rig.Acme.N(3), 1)
			g.Advance(10 * time.Minute)
		}
		rig.AssertNearly(t, 30*time.Minute+slidingBucket, p.CounterOf(rig.Acme, "sliding").ResetsIn)
		rig.AssertNearly(t, 30*time.Minute+slidingBucket, p.MustRefuse(rig.Acme.N(3)).RetryAfter)
		assert.Zero(t, p.MustRefuse(rig.Acme.N(10)).RetryAfter, "it can never fit")
		wait := p.MustRefuse(rig.Acme.N(4)).RetryAfter
		rig.AssertNearly(t, 40*time.Minute+slidingBucket, wait)
		g.Advance(wait)
		p.MustCreate(rig.Acme.N(4), 1)
	})
}

func TestASlidingLimitUnderSteadyDemandKeepsEverySpanAndWastesLittle(t *testing.T) {
	t.Parallel()
	limit := rig.SlidingHour(60)
	limit.Window = time.Second
	rig.OnLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.Unobserved)
		var grants []time.Time
		for range 60_000 / 3 {
			if p.Spend(t.Context(), rig.Acme) == nil {
				grants = append(grants, time.Now())
			}
			g.Advance(3 * time.Millisecond)
		}
		for i := 60; i < len(grants); i++ {
			require.Greater(t, grants[i].Sub(grants[i-60]), time.Second)
		}
		assert.GreaterOrEqual(t, len(grants), 60*60*95/100)
	})
}

func TestAReportFreesWhatASlidingLimitWasChargedInEachBucket(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.InTokens(rig.SlidingHour(100))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(rig.AcmeTokens(10))
		for range 2 {
			g.Advance(2 * slidingBucket)
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 20))
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 20))
		}
		p.MustReport(r, 5)
		assert.Equal(t, rig.ByLimit{"sliding": 5}, p.Taken(rig.Acme))
	})
}

func TestWorkThatGrowsForManyWindowsIsRefundedOnlyWhatStillCounts(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.InTokens(rig.SlidingHour(100))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(rig.AcmeTokens(10))
		for range 9 {
			g.Advance(25 * time.Minute)
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 10))
			p.MustUseTokens(1, 1)
		}
		assert.Equal(t, rig.ByLimit{"sliding": 33}, p.Taken(rig.Acme))
		p.MustReport(r, 75) // The first 70 have left the window.
		assert.Equal(t, rig.ByLimit{"sliding": 8}, p.Taken(rig.Acme))
	})
}

// The other tests set the clock. Here a real server's runs by itself.
func TestProcessesThatHammerASlidingLimitPassItInNoSpan(t *testing.T) {
	t.Parallel()
	if rig.RedisBinary() == "" {
		t.Skip("miniredis's clock stands still")
	}
	limit := rig.SlidingHour(60)
	limit.Window = time.Second
	s := rig.NewShop(t, limit)
	processes := []*rig.Process{s.Start(rig.Unobserved), s.Start(rig.Unobserved), s.Start(rig.Unobserved)}
	var (
		mu             sync.Mutex
		sent, answered []time.Time
	)
	require.NoError(t, errors.Join(rig.Together(6, func(i int) error {
		for done := false; !done; time.Sleep(time.Millisecond) {
			start := time.Now()
			err := processes[i%3].Spend(t.Context(), rig.Acme)
			if err != nil && !errors.Is(err, rediscaps.ErrLimitExceeded) {
				return err
			}
			mu.Lock()
			if err == nil {
				sent, answered = append(sent, start), append(answered, time.Now())
			}
			done = len(sent) >= 3*60
			mu.Unlock()
		}
		return nil
	})...))

	// Each was granted between its two times, so the nth grant is between the nth of each.
	slices.SortFunc(sent, time.Time.Compare)
	for i := 60; i < len(sent); i++ {
		require.GreaterOrEqual(t, answered[i].Sub(sent[i-60]), time.Second)
	}
}

func TestASlidingRetryAfterIsAtMostABucketLateWithPrefetch(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.SlidingHour(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = slidingBucket })
		p.MustCreate(rig.Acme, 1)
		g.Advance(slidingBucket / 4)
		p.MustCreate(rig.Acme, 1)
		if !g.Local {
			rig.Eventually(t, "a block", func() bool { return len(p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })
		}
		p.MustCreate(rig.Acme, 50)
		assert.LessOrEqual(t, p.MustRefuse(rig.Acme.N(1000)).RetryAfter, time.Hour+slidingBucket)
	})
}
