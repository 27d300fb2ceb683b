package worker

import (
	"context"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// stallLength is the shortest time without running that counts as a stall.
const stallLength = history.Timeout / 2

// stallWatch notices when the process does not run, which no library can help.
type stallWatch struct {
	mu                 sync.Mutex
	lastRun, lastStall time.Time
}

// noteStall must be called much more often than stallLength.
func (w *worker) noteStall(context.Context) {
	w.stalls.mu.Lock()
	defer w.stalls.mu.Unlock()
	gap := history.Span{From: w.stalls.lastRun, To: time.Now()}
	if !gap.From.IsZero() && gap.Length() > stallLength {
		w.stalls.lastStall = gap.To
		w.report(Report{Stall: &history.Stall{Span: gap, Worker: w.ID}})
	}
	w.stalls.lastRun = gap.To
}

// since reports whether there was a stall after t, even one that noteStall has yet to see.
func (s *stallWatch) since(t time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastStall.After(t) || time.Since(s.lastRun) > stallLength
}
