package rediscaps_test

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
)

// slidingBucket is how late room may return to slidingHour.
const slidingBucket = time.Hour / 30

func TestASlidingLimitAllowsNoDoubleBurst(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{slidingHour(60)}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustCreate(acme, 1)
		g.advance(time.Hour - 5*time.Minute)
		p.mustCreate(acme.N(59), 1)
		g.advance(10 * time.Minute) // A fixed window would start again.
		p.mustCreate(acme, 1)
		refusal := p.mustRefuse(acme)
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.EqualValues(t, 60, refusal.Counter.Used)
		assert.Equal(t, time.Hour, refusal.Counter.Window)
	})
}

func TestSlidingRoomReturnsAfterTheWindowAndAtMostABucketLate(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{slidingHour(5)}, func(t *testing.T, g *gateway) {
		p := g.start()
		for range 4 { // Each round begins at another point of a bucket.
			p.mustCreate(acme.N(5), 1)
			g.advance(time.Hour - time.Minute)
			assert.Zero(t, p.available(acme))
			g.advance(time.Minute + slidingBucket)
			assert.EqualValues(t, 5, p.available(acme))
			g.advance(25 * time.Second)
		}
	})
}

func TestASlidingRefusalSaysWhenItsAmountFits(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{slidingHour(9)}, func(t *testing.T, g *gateway) {
		p := g.start()
		for range 3 {
			p.mustCreate(acme.N(3), 1)
			g.advance(10 * time.Minute)
		}
		assertNearly(t, 30*time.Minute+slidingBucket, p.counter(acme, "sliding").ResetsIn)
		assertNearly(t, 30*time.Minute+slidingBucket, p.mustRefuse(acme.N(3)).RetryAfter)
		assert.Zero(t, p.mustRefuse(acme.N(10)).RetryAfter, "it can never fit")
		wait := p.mustRefuse(acme.N(4)).RetryAfter
		assertNearly(t, 40*time.Minute+slidingBucket, wait)
		g.advance(wait)
		p.mustCreate(acme.N(4), 1)
	})
}

func TestASlidingLimitUnderSteadyDemandKeepsEverySpanAndWastesLittle(t *testing.T) {
	t.Parallel()
	limit := slidingHour(60)
	limit.Window = time.Second
	onLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
		p := g.start(unobserved)
		var grants []time.Time
		for range 60_000 / 3 {
			if p.Spend(t.Context(), acme) == nil {
				grants = append(grants, time.Now())
			}
			g.advance(3 * time.Millisecond)
		}
		for i := 60; i < len(grants); i++ {
			require.Greater(t, grants[i].Sub(grants[i-60]), time.Second)
		}
		assert.GreaterOrEqual(t, len(grants), 60*60*95/100)
	})
}

func TestAReportFreesWhatASlidingLimitWasChargedInEachBucket(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{inTokens(slidingHour(100))}, func(t *testing.T, g *gateway) {
		p := g.start()
		r := p.mustReserve(acmeTokens(10))
		for range 2 {
			g.advance(2 * slidingBucket)
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 20))
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 20))
		}
		p.mustReport(r, 5)
		assert.Equal(t, byLimit{"sliding": 5}, p.taken(acme))
	})
}

func TestWorkThatGrowsForManyWindowsIsRefundedOnlyWhatStillCounts(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{inTokens(slidingHour(100))}, func(t *testing.T, g *gateway) {
		p := g.start()
		r := p.mustReserve(acmeTokens(10))
		for range 9 {
			g.advance(25 * time.Minute)
			require.NoError(t, r.GrowFor(t.Context(), "tokens", 10))
			p.mustUseTokens(1, 1)
		}
		assert.Equal(t, byLimit{"sliding": 33}, p.taken(acme))
		p.mustReport(r, 75) // The first 70 have left the window.
		assert.Equal(t, byLimit{"sliding": 8}, p.taken(acme))
	})
}

// The other tests set the clock. Here a real server's runs by itself.
func TestProcessesThatHammerASlidingLimitPassItInNoSpan(t *testing.T) {
	t.Parallel()
	if redisBinary() == "" {
		t.Skip("miniredis's clock stands still")
	}
	limit := slidingHour(60)
	limit.Window = time.Second
	s := newShop(t, limit)
	processes := []*process{s.start(unobserved), s.start(unobserved), s.start(unobserved)}
	var (
		mu             sync.Mutex
		sent, answered []time.Time
	)
	require.NoError(t, errors.Join(together(6, func(i int) error {
		for done := false; !done; time.Sleep(time.Millisecond) {
			start := time.Now()
			err := processes[i%3].Spend(t.Context(), acme)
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
	eachStore(t, []rediscaps.Limit{slidingHour(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = slidingBucket })
		p.mustCreate(acme, 1)
		g.advance(slidingBucket / 4)
		p.mustCreate(acme, 1)
		if !g.local {
			eventually(t, "a block", func() bool { return len(p.events.of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })
		}
		p.mustCreate(acme, 50)
		assert.LessOrEqual(t, p.mustRefuse(acme.N(1000)).RetryAfter, time.Hour+slidingBucket)
	})
}
