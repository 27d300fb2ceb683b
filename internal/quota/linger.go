package quota

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Lingers reports whether an interrupted create must keep this hold for a while.
func (h *Hold) Lingers() bool { return h.Rule.Kind.Counted && h.Leased() }

// Linger keeps the holds of a create that has failed, but whose write may still land.
// After a tenth of a lease it calls end, which must cancel them. Meanwhile the store
// has the requests that lack only these slots wait.
func (s *Settler) Linger(ctx context.Context, holds []Hold, end func(context.Context)) {
	s.background.Add(1)
	for i := range holds {
		holds[i].local.linger(holds[i].Rule.LingerFor() + s.cfg.Timeout)
	}
	noted := make(chan []Hold, 1)
	_ = flight.Finish(ctx, nil, func(ctx context.Context) error {
		noted <- s.noteLingering(ctx, holds, store.Linger)
		return nil
	})
	ctx = detach(ctx)
	time.AfterFunc(holds[0].Rule.LingerFor(), func() {
		defer s.background.Add(-1)
		lingering := <-noted
		for i := range holds {
			holds[i].Ticket.Renewed = true // It may have left its group.
		}
		end(ctx)
		s.noteLingering(ctx, lingering, store.EndLinger)
	})
}

// noteLingering returns the holds of which the store has been told. It tries only once,
// since the note runs out by itself.
func (s *Settler) noteLingering(ctx context.Context, holds []Hold, action store.Action) (noted []Hold) {
	for _, h := range holds {
		if h.local == nil {
			if _, err := s.cfg.Store.Settle(ctx, []store.Ending{{Counter: h.counter(), Ticket: h.Ticket, Action: action, Amount: h.Amount}}); err == nil {
				noted = append(noted, h)
			}
		}
	}
	return noted
}

// outwaitLingering waits for the interrupted creates that a first look has found,
// and looks again. It leaves the caller time for that.
func (r *Reader) outwaitLingering(ctx context.Context, targets []Target, q Query) ([]attempt, error) {
	var (
		poll    flight.Poller
		limited context.Context
	)
	for {
		attempts, err := r.look(ctx, targets, q)
		var longest time.Duration
		for i := range attempts {
			if !attempts[i].Rule.Shadow {
				longest = max(longest, attempts[i].state.LingersFor)
			}
		}
		if longest == 0 {
			return attempts, err
		}
		if limited == nil {
			var cancel context.CancelFunc
			limited, cancel = flight.Briefly(ctx, longest)
			defer cancel() //nolint:gocritic // it runs once
		}
		if poll.Wait(limited) != nil {
			return attempts, nil
		}
	}
}
