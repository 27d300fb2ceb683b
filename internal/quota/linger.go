package quota

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// lingers reports whether an interrupted create must keep this part for a while.
func lingers(p store.Part) bool { return p.Rule.Kind.Counted && p.Ticket.Leased }

// linger ends the parts on caps of a create that has failed, but whose write may still land,
// after a tenth of a lease. Meanwhile their sources have the requests that lack only these slots wait.
func (e *Engine) linger(ctx context.Context, kept []store.Part, mayDefer bool) {
	noted := make(chan []store.Part, 1)
	e.background.Add(1)
	_ = flight.Finish(ctx, nil, func(ctx context.Context) error {
		noted <- e.noteLingering(ctx, kept, store.Linger)
		return nil
	})
	time.AfterFunc(kept[0].Rule.LingerFor(), func() {
		defer e.background.Add(-1)
		ctx, notes := detach(ctx), <-noted
		for i := range kept {
			kept[i].Ticket.Renewed = true // It may have left its group.
		}
		_ = e.end(ctx, "", kept, mayDefer)
		e.noteLingering(ctx, notes, store.EndLinger)
	})
}

// noteLingering returns the parts of which the store has been told. It tries only once,
// since the note runs out by itself.
func (e *Engine) noteLingering(ctx context.Context, parts []store.Part, action store.Action) (noted []store.Part) {
	for _, p := range parts {
		note := []store.Part{{Counter: p.Counter, Amount: p.Amount, Ticket: p.Ticket, Source: p.Source, Action: action}}
		if p.Source != nil {
			_ = p.Source.Apply(ctx, store.Step{Parts: note}) // Only the store can fail.
		}
		if note[0].Action != store.None && e.send(ctx, store.Step{Parts: note}) == nil {
			noted = append(noted, note[0])
		}
	}
	return noted
}

// outwaitLingering is look, but it waits for the interrupted creates that it finds, and
// looks again. It leaves the caller time for that.
func (e *Engine) outwaitLingering(ctx context.Context, parts []store.Part, q Query) ([]attempt, error) {
	var (
		poll    flight.Poller
		limited context.Context
	)
	for {
		attempts, err := e.look(ctx, parts, q)
		var longest time.Duration
		for _, a := range attempts {
			if binding(a.Rule) {
				longest = max(longest, a.State.LingersFor)
			}
		}
		if longest == 0 {
			return attempts, err
		}
		if limited == nil {
			var cancel context.CancelFunc
			limited, cancel = flight.Briefly(ctx, longest)
			defer cancel() // It runs once.
		}
		if poll.Wait(limited) != nil {
			return attempts, nil
		}
	}
}
