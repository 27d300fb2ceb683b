package link

import (
	"sync/atomic"
	"time"
)

const (
	// A finding is checked again after recheckAfter, since a proxy can gain a shard.
	// A check that found nothing out is repeated after retryAfter.
	recheckAfter = 10 * time.Second
	retryAfter   = time.Second
	never        = 100 * 365 * 24 * time.Hour
)

// schedule gives a check to one goroutine at a time. The zero schedule is due.
type schedule struct{ next atomic.Pointer[time.Time] }

// claim reports whether the check is due, and if so puts the next one off by d.
func (s *schedule) claim(d time.Duration) bool {
	next := s.next.Load()
	return (next == nil || time.Until(*next) <= 0) && s.next.CompareAndSwap(next, new(time.Now().Add(d)))
}

func (s *schedule) putOff(d time.Duration) { s.next.Store(new(time.Now().Add(d))) }
