package prefetch_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestALargerAmountOnASlidingLimitGetsItsOwnRetryAfter(t *testing.T) {
	t.Parallel()
	w := newWorld(t, sliding)
	p, other := w.start(), w.start(noPrefetch)
	other.mustCreate(acme.N(10), 1)
	w.advance(5 * bucket)
	other.mustCreate(acme.N(limit-10), 1)

	small, large := acme.N(10), acme.N(11)
	soon := p.mustRefuse(small).RetryAfter
	assert.False(t, p.asksToRefuse(small))
	later := p.mustRefuse(large).RetryAfter
	assert.Greater(t, later, soon+4*bucket)
	assert.False(t, p.asksToRefuse(large))
	w.advance(later + tick/10)
	other.mustCreate(large, 1)
}
