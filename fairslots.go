package rediscaps

import (
	"container/list"
	"context"
	"sync"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// fairSlots is a semaphore that no tenant can fill. A tenant may take a slot if
// it has none, or fewer than half as many as are free. So slots stay free for
// others even if its callbacks never return. Waiting tenants take turns.
type fairSlots struct {
	size int

	mu      sync.Mutex
	free    int
	tenants map[string]*tenantSlots // those that hold a slot or wait for one
	turns   list.List               // of the *tenantSlots that wait, the next first
}

type tenantSlots struct {
	held    int
	waiters list.List     // of chan struct{}, each closed when it is given a slot
	turn    *list.Element // nil if it has no waiters
}

func newFairSlots(size int) *fairSlots {
	return &fairSlots{size: size, free: size, tenants: make(map[string]*tenantSlots)}
}

// acquire reports whether it took a slot before ctx ended.
func (s *fairSlots) acquire(ctx context.Context, tenant string) bool {
	given := make(chan struct{})
	s.mu.Lock()
	t := s.tenants[tenant]
	if t == nil {
		t = new(tenantSlots)
		s.tenants[tenant] = t
	}
	waiter := t.waiters.PushBack(given)
	if t.turn == nil {
		t.turn = s.turns.PushBack(t)
	}
	s.handOut()
	s.mu.Unlock()

	if flight.Await(ctx, given) == nil {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-given:
		return true
	default:
		s.dequeue(t, waiter)
		s.forgetIfIdle(tenant)
		return false
	}
}

func (s *fairSlots) release(tenant string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free++
	s.tenants[tenant].held--
	s.forgetIfIdle(tenant)
	s.handOut()
}

// handOut gives free slots to the waiting tenants that may have them.
func (s *fairSlots) handOut() {
	for turn := s.turns.Front(); turn != nil && s.free > 0; {
		t := turn.Value.(*tenantSlots) //nolint:forcetypeassert // the list holds nothing else
		if 2*t.held >= s.free {
			turn = turn.Next()
			continue
		}
		s.free--
		t.held++
		s.turns.MoveToBack(turn)
		first := t.waiters.Front()
		close(first.Value.(chan struct{})) //nolint:forcetypeassert // as above
		s.dequeue(t, first)
		turn = s.turns.Front()
	}
}

func (s *fairSlots) dequeue(t *tenantSlots, waiter *list.Element) {
	if t.waiters.Remove(waiter); t.waiters.Len() == 0 {
		s.turns.Remove(t.turn)
		t.turn = nil
	}
}

func (s *fairSlots) forgetIfIdle(tenant string) {
	if t := s.tenants[tenant]; t.held == 0 && t.turn == nil {
		delete(s.tenants, tenant)
	}
}
