package prefetch_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// beginFour has p begin four small works, with two blocks open.
func beginFour(p *process) (works []*work) {
	p.takeBlock(acme).mustDraw(acme.N(blockSize/2), 1)
	for range 4 {
		works = append(works, p.mustBeginDraw(acme))
	}
	return works
}

func TestReportsThatTogetherPassTheLimitStopTheNextRequest(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start()
		for _, k := range beginFour(p) {
			k.endWithReport(limit * 3 / 8)
		}
		p.mustRefuse(acme)
	})
}

func TestBlockThatReportsHaveOvertakenIsNotUsed(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start()
		first, second := p.takeBlock(acme).mustBeginDraw(acme), p.mustBeginDraw(acme)
		fetched, reported := make(chan struct{}), make(chan struct{})
		p.store.once(fetch, func(call func()) {
			call()
			close(fetched)
			<-reported
		})
		half := acme.N(blockSize / 2)
		require.NoError(t, p.Do(w.ctx, half, w.table.Create(half)))
		<-fetched
		for _, k := range []*work{first, second} {
			require.NoError(t, p.Report(k.ctx, w.limits[0].Name, limit/2))
			k.result <- nil
			require.NoError(t, <-k.done)
		}
		close(reported)
		p.rest()
		p.mustRefuse(acme)
	})
}

func TestBlockThatHasOvertakenAReportIsNotUsed(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start()
		k := p.takeBlock(acme).mustBeginDraw(acme)
		require.NoError(t, p.Report(k.ctx, w.limits[0].Name, limit))
		arrived, release := p.store.hold(settle)
		k.result <- nil
		<-arrived
		require.NoError(t, p.Do(w.ctx, acme, w.table.Create(acme)), "Redis does not know yet")
		assert.Zero(t, p.control.Held())
		release()
		require.NoError(t, <-k.done)
		p.mustRefuse(acme)
	})
}

func TestReportBeyondItsBlockIsChargedThoughTheCallerHasLeft(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		p.store.once(settle, func(call func()) {
			time.Sleep(50 * time.Millisecond) // Time for a Do that does not wait to return.
			call()
		})
		ctx, leave := context.WithCancel(w.ctx)
		require.NoError(t, p.Do(ctx, acme, func(ctx context.Context) error {
			defer leave()
			return p.Report(ctx, w.limits[0].Name, limit)
		}))
		p.mustRefuse(acme)
	})
}

func TestReportOnAReservationEndsTheBlocksThatItLeavesNoRoomFor(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		r, err := p.Reserve(w.ctx, acme.N(limit*3/4))
		require.NoError(t, err)
		require.NoError(t, r.Report(w.limits[0].Name, limit))
		require.NoError(t, r.Commit(w.ctx))
		p.mustRefuse(acme)
	})
}
