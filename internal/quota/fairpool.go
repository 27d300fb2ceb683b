package quota

import (
	"container/list"
	"context"
	"sync"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// fairPool is a semaphore that no tenant can take whole. A tenant that has a
// callback running gets another only while it has fewer than half of those that
// are free, so some are left for the others even if all of its own hang. Tenants
// that wait take turns.
type fairPool struct {
	mu      sync.Mutex
	free    int
	tenants map[string]*poolUser
	turns   list.List // of the *poolUser that wait
}

type poolUser struct {
	running int
	waiting list.List     // of chan struct{}, closed when it may run
	turn    *list.Element // in turns, or nil
}

// acquire must be followed by release, unless it fails.
func (p *fairPool) acquire(ctx context.Context, tenant string) error {
	p.mu.Lock()
	user := p.tenants[tenant]
	if user == nil {
		if p.tenants == nil {
			p.tenants = make(map[string]*poolUser)
		}
		user = new(poolUser)
		p.tenants[tenant] = user
	}
	admitted := make(chan struct{})
	place := user.waiting.PushBack(admitted)
	if user.turn == nil {
		user.turn = p.turns.PushBack(user)
	}
	p.admit()
	p.mu.Unlock()

	if flight.Await(ctx, admitted) == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	err := flight.Await(ctx, admitted) // It may have been admitted meanwhile.
	if err != nil {
		user.waiting.Remove(place)
		p.tidy(tenant, user)
	}
	return err
}

func (p *fairPool) release(tenant string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	user := p.tenants[tenant]
	user.running--
	p.free++
	p.tidy(tenant, user)
	p.admit()
}

// admit starts all that may run.
func (p *fairPool) admit() {
	for turn := p.turns.Front(); turn != nil && p.free > 0; {
		user := turn.Value.(*poolUser) //nolint:forcetypeassert // the list has nothing else
		turn = turn.Next()
		if user.running > 0 && user.running >= p.free/2 {
			continue
		}
		close(user.waiting.Remove(user.waiting.Front()).(chan struct{})) //nolint:forcetypeassert // as above
		user.running++
		p.free--
		p.turns.Remove(user.turn)
		if user.turn = nil; user.waiting.Len() > 0 {
			user.turn = p.turns.PushBack(user)
		}
		turn = p.turns.Front()
	}
}

// tidy forgets a tenant that has nothing left in the pool.
func (p *fairPool) tidy(tenant string, user *poolUser) {
	if user.waiting.Len() > 0 {
		return
	}
	if user.turn != nil {
		p.turns.Remove(user.turn)
		user.turn = nil
	}
	if user.running == 0 {
		if delete(p.tenants, tenant); len(p.tenants) == 0 {
			p.tenants = nil // A map never shrinks.
		}
	}
}
