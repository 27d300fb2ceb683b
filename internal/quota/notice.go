package quota

import (
	"context"
	"sync"

	"github.com/rediscaps/rediscaps/internal/store"
)

// notices are those that callbacks have raised, and that the observer has yet to get.
type notices struct {
	mu      sync.Mutex
	pending []Event
}

// Notice is for a rule's callback that has something to tell the observer. That
// happens once the callbacks have ended, since an observer that calls the limiter
// would otherwise wait for them, and they for it.
func (e *Engine) Notice(c store.Counter, what error) {
	e.notices.mu.Lock()
	defer e.notices.mu.Unlock()
	e.notices.pending = append(e.notices.pending, Event{Op: OpNotice, Start: InMemory, Counter: c, Err: what})
}

func (e *Engine) emitNotices(ctx context.Context) {
	e.notices.mu.Lock()
	pending := e.notices.pending
	e.notices.pending = nil
	e.notices.mu.Unlock()
	for _, event := range pending {
		e.Emit(ctx, event)
	}
}
