package prefetch_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// lateInABucket returns a process that has taken a block in the first bucket. The
// second begins in a little over one tick.
func lateInABucket(t *testing.T) (w *world, p, other *process) {
	t.Helper()
	t.Parallel()
	w = newWorld(t, sliding)
	p, other = w.start(), w.start(noPrefetch)
	other.mustCreate(acme, 1)
	w.advance(2 * tick)
	return w, p.takeBlock(acme), other
}

func TestSlidingRetryAfterIsAtMostOneBucketLate(t *testing.T) {
	w, p, other := lateInABucket(t)
	p.mustDraw(acme.N(25), 1)
	large := acme.N(limit - 1)
	wait := other.mustRefuse(large).RetryAfter
	assert.LessOrEqual(t, wait, span+bucket, "while the block is open")
	p.drain()
	assert.LessOrEqual(t, other.mustRefuse(large).RetryAfter, wait, "once it is back")
	w.advance(wait + tick/10)
	other.mustCreate(large, 1)
}

func TestSlidingDrawCountsInTheBucketOfItsOwnTime(t *testing.T) {
	w, p, other := lateInABucket(t)
	p.mustDraw(acme.N(7), 1)
	w.advance(2 * tick)
	p.mustDraw(acme.N(5), 1)
	p.wire.twice.Store(true)
	w.advance(span - tick)
	assert.Equal(t, []int64{1 + warmUp + 7 + 5}, other.taken(acme))
	w.advance(tick)
	assert.Equal(t, []int64{5}, other.taken(acme))
}

func TestLowerReportOnASlidingDrawFreesItsOwnBucket(t *testing.T) {
	w, p, other := lateInABucket(t)
	early, late := p.mustBeginDraw(acme.N(6)), p.mustBeginDraw(acme.N(7))
	higher := p.mustBeginDraw(acme)
	w.advance(2 * tick)
	p.mustDraw(acme.N(5), 1)
	early.endWithReport(2)
	higher.endWithReport(4) // The 3 more are used now.
	w.advance(2 * tick)
	late.endWithReport(1)
	p.drain()
	assert.Equal(t, []int64{1 + warmUp + 2 + 1 + 4 + 5}, other.taken(acme))
	w.advance(span - 2*tick)
	assert.Equal(t, []int64{5 + 3}, other.taken(acme))
}
