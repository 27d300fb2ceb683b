package main

import (
	"math"
	"math/bits"
	"time"
)

// precision is the number of leading bits kept of a duration, for an error below 1%.
const precision = 7

// histogram counts durations without allocating, so that it adds nothing to a contender's figures.
type histogram struct {
	buckets [(64 - precision) << (precision - 1)]uint32
	count   int
}

func (h *histogram) add(d time.Duration) {
	shift := max(bits.Len64(uint64(d))-precision, 0)
	h.buckets[shift<<(precision-1)+int(d>>shift)]++
	h.count++
}

func (h *histogram) merge(other *histogram) {
	for i, n := range &other.buckets {
		h.buckets[i] += n
	}
	h.count += other.count
}

// quantile returns the middle of the bucket in which the share q of all durations is reached.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int(math.Ceil(q * float64(h.count)))
	for i, n := range &h.buckets {
		if rank -= int(n); rank <= 0 {
			shift := max(i>>(precision-1)-1, 0)
			return time.Duration((i-shift<<(precision-1))<<shift + 1<<shift/2)
		}
	}
	return 0
}
