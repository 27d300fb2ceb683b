package prefetch_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestFirstRequestTakesOnlyItsOwnAmount(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, other := w.start(), w.start(noPrefetch)
		p.mustAsk(acme.N(10))
		assert.Zero(t, p.store.count(fetch))
		assert.Equal(t, []int64{10}, other.taken(acme))

		p.mustAsk(acme.N(10))
		assert.Equal(t, []int64{warmUp + blockSize}, other.taken(acme))
	})
}

func TestDrawsCostNoRoundTrip(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		before := p.wire.trips.Load()
		p.mustCreate(acme, 5)
		assert.Equal(t, http.StatusOK, serve(p).Code)
		if !w.isCap() {
			require.NoError(t, p.Spend(w.ctx, acme))
		}
		assert.Equal(t, before, p.wire.trips.Load())
	})
}

func serve(p *process) *httptest.ResponseRecorder {
	limited := p.Middleware(func(*http.Request) (rediscaps.Request, error) { return acme, nil })
	response := httptest.NewRecorder()
	limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", nil))
	return response
}

func TestReserveDrawsNothingButIsNotRefusedForItsOwnBlock(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		for _, amount := range []int64{1, limit - warmUp - 1} {
			assert.NotZero(t, p.asks(func() {
				_, err := p.Reserve(w.ctx, acme.N(amount))
				require.NoError(t, err)
			}))
		}
	})
}

func TestBlocksGrowWithDemandAndShrinkNearTheLimit(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start()
		p.mustCreate(acme, 2)
		p.mustDraw(acme, limit-2-20) // Each block is there before the last runs out.
		p.mustCreate(acme, 20)
		p.mustRefuse(acme)

		var largest int64
		for _, e := range p.eventsOf(rediscaps.OpPrefetch) {
			assert.LessOrEqual(t, 8*e.Amount, e.Counter.Available()+e.Amount, "more than an eighth of the room")
			largest = max(largest, e.Amount)
		}
		assert.Greater(t, largest, int64(limit/16))
		assert.GreaterOrEqual(t, p.lastEvent(rediscaps.OpPrefetch).Counter.Available(), int64(7))
	})
}

func TestNextBlockComesBeforeTheLastEnds(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		late := 5 * tick
		if w.limits[0].Sliding {
			late = 3 * tick
		}
		for range 3 {
			w.advance(late)
			p.mustDraw(acme, 1)
		}
		w.advance(2 * late)
		assert.Zero(t, p.control.Held(), "a counter that has gone quiet takes no more")
	})
}

func TestRequestThatFindsItsBlockEndedWaitsForTheNext(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		w.advance(life + tick/2)
		require.Zero(t, p.control.Held())
		p.mustDraw(acme, 3)
		assert.Equal(t, 2, p.store.count(fetch))
	})
}

func TestRequestAsksForItselfOnceABlockHasComeLate(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		w.advance(life + tick/2)
		p.store.once(fetch, func(call func()) {
			call()
			p.control.Skip(life)
		})
		p.mustAsk(acme)
		p.control.Skip(tick)
		p.mustAsk(acme)
	})
}

func TestFrozenProcessDrawsNothingAfterItsBlocksEnd(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		p.frozen = true
		w.advance(life + tick/2)
		p.mustHaveNoBlock(acme)

		w.advance(tick)
		p.takeBlock(acme)
		w.advance(span + 4*bucket)
		other.mustCreate(acme.N(limit-w.rowsUnderCap()), 1)
		p.mustRefuse(acme)
	})
}

func (w *world) rowsUnderCap() int64 {
	if w.isCap() {
		return w.table.Total("acme")
	}
	return 0
}

func TestBlocksLifeCountsFromWhenItWasAskedFor(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start()
		p.store.once(fetch, func(call func()) {
			call()
			p.control.Skip(2 * tick)
		})
		p.takeBlock(acme)
		rest := 4 * tick
		if w.limits[0].Sliding {
			rest = 2 * tick
		}
		p.control.Skip(rest)
		p.mustHaveNoBlock(acme)
	})
}

func TestLateBlockGoesBackAndItsRequestKeepsItsAmount(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start()
		p.store.once(fetch, func(call func()) {
			call()
			p.control.Skip(life)
		})
		p.mustCreate(acme.N(10), 2)
		assert.Len(t, p.eventsOf(rediscaps.OpPrefetch), 1)
		assert.Zero(t, p.control.Held())
		w.start(noPrefetch).mustFill(acme, limit-20)
	})
}

func TestBlockEndsWithItsWindow(t *testing.T) {
	t.Parallel()
	w := newWorld(t, calls)
	p, other := w.start(), w.start(noPrefetch)
	other.mustCreate(acme, 1)
	w.advance(span - tick/2)
	p.takeBlock(acme).frozen = true
	w.advance(tick)
	other.mustCreate(acme.N(limit), 1)
	p.mustRefuse(acme) // Its give-back frees nothing of the new window.
	other.mustRefuse(acme)
}

func TestBlockEndsWhenItsRecountIsTooOld(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start(func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = 2 * tick }).takeBlock(acme)
	w.table.Insert(acme.N(limit))
	w.advance(3 * tick)
	p.mustRefuse(acme)
}

func TestUndrawnGoesBackOnceAndWithNoRecount(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		p.mustDraw(acme, 7)
		recounts := w.table.Calls()
		w.advance(life + tick/2)
		commands := p.wire.takeSent()
		require.Len(t, commands, 2, "a fetch and a give-back")
		for _, words := range append(commands, commands...) {
			require.NoError(t, w.admin.Do(w.ctx, words...).Err())
		}
		other.mustFill(acme, limit-warmUp-7)
		assert.Equal(t, recounts, w.table.Calls())
	})
}

func TestCapBlockGoesBackAlsoAfterItWasStruckOffTheList(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start().takeBlock(acme)
	p.frozen = true
	w.advance(lease + life + tick)
	other := w.start().takeBlock(acme) // This drops blocks that are a lease overdue.
	other.drain()
	p.wake()
	other.mustFill(acme, limit-2*warmUp)
}

func TestCapsDrawnAmountComesBackOnlyByARecount(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, other := w.start().takeBlock(acme), w.start(noPrefetch)
	k := p.mustBeginDraw(acme.N(10))
	w.table.Insert(acme.N(4)) // It says that it has failed, but a part has landed.
	k.end(errFailed)
	p.drain()
	other.mustRefuse(acme.N(limit - warmUp))
	other.mustFill(acme, limit-warmUp-4)
}

func TestRecountKeepsABlockAndWhatIsDrawnDuringIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start().takeBlock(acme)
	meanwhile := make(chan func(), 1)
	other := w.start(noPrefetch, func(cfg *rediscaps.CountConfig) {
		cfg.Counter = func(ctx context.Context, key rediscaps.Key) (int64, error) {
			rows, err := w.table.Counter(ctx, key)
			if len(meanwhile) > 0 {
				(<-meanwhile)()
			}
			return rows, err
		}
	})
	require.NoError(t, other.Refresh(w.ctx, acme))
	assert.Equal(t, []int64{warmUp + blockSize}, other.taken(acme))

	meanwhile <- func() {
		assert.NoError(t, p.create(acme.N(9)))
		assert.NoError(t, p.Drain(w.ctx))
	}
	require.NoError(t, other.Refresh(w.ctx, acme))
	other.mustFill(acme, limit-warmUp-9)
}

func TestOneSlowCreatePinsNoBlock(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, other := w.start().takeBlock(acme), w.start(noPrefetch)
	slow := p.mustBeginDraw(acme.N(3))
	p.mustDraw(acme, 5)
	w.advance(life + tick/2)
	counters, err := other.Counters(w.ctx, acme)
	require.NoError(t, err)
	assert.Equal(t, [2]int64{warmUp + 5, 3}, [2]int64{counters[0].Used, counters[0].Reserved})

	w.advance(lease - tick) // Its lease began again when the block went back.
	other.mustFill(acme, limit-warmUp-5-3)
	slow.end(errFailed)
	other.mustFill(acme, 3)
}

func TestSlowCreateFromABlockIsRenewed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start(func(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.Prefetch = 900*time.Millisecond, 300*time.Millisecond })
	for {
		var (
			k   *work
			err error
		)
		drawn := p.asks(func() { k, err = p.begin(acme) }) == 0
		require.NoError(t, err)
		if drawn {
			defer k.end(nil)
			break
		}
		k.end(nil)
	}
	p.drain()
	before := p.store.count(settle)
	require.Eventually(t, func() bool { return p.store.count(settle) >= before+2 }, patience, 10*time.Millisecond)
}

func TestFailedCreateFromAnEndedBlockIsFreeWhenDoReturns(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start().takeBlock(acme)
	k := p.mustBeginDraw(acme.N(3))
	p.drain()
	p.store.once(settle, func(call func()) {
		assert.Never(t, func() bool { return len(k.done) > 0 }, 100*time.Millisecond, 10*time.Millisecond, "Do has returned")
		call()
	})
	k.result <- errFailed
	require.Eventually(t, func() bool { return len(k.done) > 0 }, patience, time.Millisecond)
	w.start(noPrefetch).mustCreate(acme.N(limit-warmUp), 1)
	p.rest()
}

func TestQuietTenantWaitsForOneRoundTrip(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start()
	arrived, release := p.store.hold(settle)
	require.NoError(t, p.Do(w.ctx, acme, w.table.Create(acme)))
	<-arrived
	release()
	p.drain()
	counters, err := w.start(noPrefetch).Counters(w.ctx, acme)
	require.NoError(t, err)
	assert.Equal(t, [2]int64{1, 0}, [2]int64{counters[0].Used, counters[0].Reserved})
	assert.Len(t, p.eventsOf(rediscaps.OpCommit), 1)
}

func TestReportOnADrawIsSettledWithItsBlock(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		before := p.wire.trips.Load()
		p.mustBeginDraw(acme.N(5)).endWithReport(2)
		p.mustBeginDraw(acme.N(5)).endWithReport(9)
		assert.Equal(t, before, p.wire.trips.Load())

		p.mustBeginDraw(acme).endWithReport(100) // More than the block has.
		assert.Equal(t, []int64{warmUp + 111}, other.taken(acme))
	})
}

func TestReportAfterItsBlockHasEndedCountsOnce(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		lower, higher := p.mustBeginDraw(acme.N(5)), p.mustBeginDraw(acme.N(5))
		p.wire.twice.Store(true)
		w.advance(life + tick/2)
		lower.endWithReport(2)
		higher.endWithReport(50)
		assert.Equal(t, []int64{warmUp + 52}, other.taken(acme))
	})
}

func TestHigherReportGoesToTheCurrentWindowEvenIfTheTimerIsLate(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		k := p.mustBeginDraw(acme.N(5))
		p.frozen = true
		w.advance(span + 4*bucket)
		k.endWithReport(12)
		p.wake()
		assert.Equal(t, []int64{7}, other.taken(acme))
	})
}

func TestReportOnACapsDrawCommitsThatMuch(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p := w.start().takeBlock(acme)
	k := p.mustBeginDraw(acme.N(10))
	w.table.Insert(acme.N(4))
	k.endWithReport(4)
	p.drain()
	w.start(noPrefetch).mustFill(acme, limit-warmUp-4)
}

func TestDrawShowsTheNumbersOfItsFetchPlusWhatWasDrawn(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		w.start(noPrefetch).mustCreate(acme.N(100), 1) // It can't know of this.
		p.mustDraw(acme.N(3), 2)
		c := p.lastEvent(rediscaps.OpReserve).Counter
		assert.Len(t, p.eventsOf(rediscaps.OpCommit), 4)
		assert.Equal(t, [2]int64{limit, warmUp + 6}, [2]int64{c.Max, c.Used + c.Reserved})
		if w.isCap() {
			return
		}

		w.advance(2 * tick)
		assert.Equal(t, strconv.Itoa(limit-warmUp-7), serve(p).Header().Get("RateLimit-Remaining"))
		assert.LessOrEqual(t, p.lastEvent(rediscaps.OpReserve).Counter.ResetsIn, c.ResetsIn-2*tick)
	})
}

func TestObserverMayCallTheLimiter(t *testing.T) {
	t.Parallel()
	for _, op := range []rediscaps.Op{rediscaps.OpPrefetch, rediscaps.OpCommit} {
		t.Run(string(op), func(t *testing.T) {
			w := newWorld(t, projects)
			var p *process
			results := make(chan error, 8)
			p = w.start(func(cfg *rediscaps.CountConfig) {
				cfg.Observer = func(_ context.Context, e rediscaps.Event) {
					if e.Op == op {
						results <- p.Refresh(w.ctx, acme)
					}
				}
			})
			p.mustCreate(acme, 2)
			require.NotEmpty(t, results)
			assert.NoError(t, <-results)
		})
	}
}

func TestReportPastTheLimitStopsTheNextRequest(t *testing.T) {
	t.Parallel()
	for name, report := range map[string]func(*process){
		"drawn": func(p *process) { p.mustBeginDraw(acme).endWithReport(limit) },
		"reserved": func(p *process) {
			r, err := p.Reserve(p.world.ctx, acme)
			require.NoError(p.world.t, err)
			require.NoError(p.world.t, r.Report(p.world.limits[0].Name, limit))
			require.NoError(p.world.t, r.Commit(p.world.ctx))
		},
	} {
		t.Run(name, func(t *testing.T) {
			forEach(t, windows, func(t *testing.T, w *world) {
				p := w.start().takeBlock(acme)
				p.mustDraw(acme.N(blockSize/2), 1)
				require.Greater(t, p.control.Held(), int64(blockSize), "it has no second block")
				report(p)
				p.mustRefuse(acme)
			})
		})
	}
}

func TestReportBeyondItsBlockIsChargedWhenDoReturns(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p, other := w.start().takeBlock(acme), w.start(noPrefetch)
		k := p.mustBeginDraw(acme)
		require.NoError(t, p.Report(k.ctx, w.limits[0].Name, 100))
		arrived, release := p.store.hold(settle)
		k.result <- nil
		<-arrived
		assert.Equal(t, []int64{warmUp + blockSize}, other.taken(acme))
		assert.Empty(t, k.done, "Do has returned before Redis knew")
		release()
		require.NoError(t, <-k.done)
		assert.Equal(t, []int64{warmUp + 100}, other.taken(acme))
	})
}

func TestReportThatFitsLeavesTheNextBlockOpen(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		p.mustDraw(acme.N(blockSize/2), 1)
		p.mustBeginDraw(acme).endWithReport(100)
		assert.NotZero(t, p.control.Held())
	})
}

func TestRequestLargerThanABlockFetchesNone(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		w.advance(life + tick/2)
		p.mustRefuse(acme.N(limit + 1))
		p.mustAsk(acme.N(limit / 4))
		assert.Equal(t, 1, p.store.count(fetch))
	})
}

// Sending a write can run the observer, which may call the limiter and so wait for the fetch.
func TestFetchNeitherSendsNorAwaitsAMissedWrite(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start(func(cfg *rediscaps.CountConfig) { cfg.Timeout = 5 * time.Second }).takeBlock(acme)
		r, err := p.Reserve(w.ctx, acme)
		require.NoError(t, err)
		require.NoError(t, r.Report(w.limits[0].Name, 2))
		p.wire.down.Store(true)
		require.NoError(t, r.Commit(w.ctx))
		arrived, release := p.store.hold(settle)
		<-arrived
		stop := context.AfterFunc(w.ctx, release)

		p.mustDraw(acme.N(blockSize/2), 1) // This wants the next block.
		require.True(t, stop(), "the fetch has waited for the write")
		release()
		assert.Equal(t, 1, p.store.count(fetch))
	})
}
