package quota

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// TakeQuickly is the short path of Take, for an amount on one enforced cap whose room is in this
// process: in a block, or in a local store. After the zero Quick, call Take. Any other is
// ended by CommitQuickly, or by the grant that Adopt makes of it.
func (e *Engine) TakeQuickly(ctx context.Context, c store.Counter, amount int64) store.Quick {
	if e.quick == nil || ctx.Err() != nil || e.outbox.endings.Len()+e.outbox.stale.Len() > 0 {
		return store.Quick{}
	}
	q, usage := e.quick.TakeQuickly(ctx, c, amount)
	if e.Verbose && q.Source != nil {
		e.Observer(ctx, Event{
			Op: OpReserve, Outcome: outcomeGranted, Start: InMemory, Counter: c, Usage: usage, Amount: amount, Rise: Rise{Known: e.blocks != nil},
		})
	}
	return q
}

// CommitQuickly commits the whole amount. If it returns false it has done nothing.
func (e *Engine) CommitQuickly(ctx context.Context, q store.Quick, c store.Counter, amount int64) bool {
	committed := q.Source.CommitQuickly(q.ID, amount)
	if committed && e.Verbose {
		e.Observer(ctx, Event{Op: OpCommit, Start: InMemory, Counter: c, Amount: amount})
	}
	return committed
}

// Adopt makes g the grant that Take would have made in place of q.
func (e *Engine) Adopt(g *Grant, q store.Quick, c store.Counter, amount int64) {
	g.one[0] = store.Part{
		Counter: c, Amount: amount, Source: q.Source, Ticket: store.Ticket{ID: q.ID, Leased: true, Kept: true},
		Usage: store.Usage{Max: store.Unlimited},
	}
	g.engine, g.parts, g.mayDraw = e, g.one[:], true
}

// HasQuickPath reports whether TakeQuickly can ever grant under the rule.
func (e *Engine) HasQuickPath(r *store.Rule) bool {
	return e.quick != nil && r.Kind.Counted && !r.Shadow
}
