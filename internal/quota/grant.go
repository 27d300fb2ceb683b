package quota

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// ErrEnded is the error of a change to a grant that has ended.
var ErrEnded = errors.New("the grant has ended")

// Grant is a request that was admitted, until its work ends. It owns its parts, its
// reports and its lease, and it ends once. It is safe for concurrent use.
type Grant struct {
	engine  *Engine
	id      *handle       // or nil
	lease   time.Duration // or 0 for the engine's
	mayDraw bool

	// renewing guards parts, also across a round trip. mu guards the rest, and is
	// locked second.
	renewing sync.Mutex
	parts    []store.Part

	mu          sync.Mutex
	ended       bool
	reports     []report
	stopRenewal context.CancelFunc // of the last one to begin

	alive keptAlive
	one   [1]store.Part
}

// report is the last that the work has reported for one counter.
type report struct {
	store.Counter
	used int64
}

func reportFor(reports []report, rule *store.Rule) *report {
	for i := range reports {
		if reports[i].Rule.Name == rule.Name {
			return &reports[i]
		}
	}
	return nil
}

// Space returns room for the parts that will be given to Take. One needs no allocation.
func (g *Grant) Space(parts int) []store.Part {
	if parts > 1 {
		return make([]store.Part, 0, parts)
	}
	return g.one[:0]
}

// Parts returns them as they were granted. Call it before the grant is used in any other way.
func (g *Grant) Parts() []store.Part { return g.parts }

// View calls see with the parts, which it must not keep. It waits for a renewal in flight.
func (g *Grant) View(see func([]store.Part)) {
	g.renewing.Lock()
	defer g.renewing.Unlock()
	if !g.Ended() {
		see(g.parts)
	}
}

// Ended reports whether End has been called.
func (g *Grant) Ended() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.ended
}

// Report says how much of a counter the work has used so far.
func (g *Grant) Report(c store.Counter, used int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if last := reportFor(g.reports, c.Rule); g.ended {
		return
	} else if last != nil {
		last.used = used
		return
	}
	g.reports = append(g.reports, report{c, used})
}

// Reported returns the last report on a limit, and what earlier handles of the grant have reported.
func (g *Grant) Reported(rule *store.Rule) (own, earlier int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r := reportFor(g.reports, rule); r != nil {
		own = r.used
	}
	if g.id != nil {
		if r := reportFor(g.id.base, rule); r != nil {
			earlier = r.used
		}
	}
	return own, earlier
}

// Grow takes further parts, and renews the lease. After an error the grant is as it was.
func (g *Grant) Grow(ctx context.Context, parts []store.Part, req Request) error {
	// Not under the lock, which a renewal needs while this waits for a recount.
	ctx, req.Lease, req.handle, req.purpose = g.tag(ctx), g.lease, g.id, toGrow
	parts, err := g.takeMore(ctx, &req, parts)
	if err != nil {
		return err
	}
	if _, err := g.renew(ctx, parts); errors.Is(err, ErrEnded) { // After any other error, End finds out.
		g.engine.rollBack(ctx, &req, parts)
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.alive.ctx != nil && g.alive.shard == nil && !g.ended { // Its first parts needed no renewals.
		g.engine.keepalive.add(g)
	}
	return nil
}

func (g *Grant) takeMore(ctx context.Context, req *Request, parts []store.Part) ([]store.Part, error) {
	if h := g.id; h != nil {
		h.growing.Add(1)
		defer h.growing.Add(-1)
		// The handle could not end a part on a limit that has been added since it began.
		parts = slices.DeleteFunc(parts, func(p store.Part) bool { return !h.knows(p.Rule) })
	}
	return g.engine.take(ctx, req, parts)
}

func (g *Grant) tag(ctx context.Context) context.Context {
	if g.id == nil {
		return ctx
	}
	return g.engine.Tag(ctx, g.id.ID.ID)
}

// Renew restarts the lease, and stores the reports so far. It returns nil, an error
// that matches ErrLeaseLost, or the store's.
func (g *Grant) Renew(ctx context.Context) error {
	start, ctx := g.engine.Now(), g.tag(ctx)
	first, err := g.renew(ctx, nil)
	if first == nil || errors.Is(err, context.Canceled) && g.Ended() {
		return nil
	}
	if cancelled := errors.Is(err, context.Canceled) && ctx.Err() != nil; err != nil && !cancelled && !errors.Is(err, ErrLeaseLost) {
		err = fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	g.engine.Emit(ctx, Event{Op: OpExtend, Start: start, Counter: first.Counter, Amount: first.Amount, Err: err})
	return err
}

// renew also makes the later parts the grant's. It returns a copy of the first part, if there is one.
func (g *Grant) renew(ctx context.Context, later []store.Part) (first *store.Part, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	g.renewing.Lock()
	defer g.renewing.Unlock()
	g.mu.Lock()
	ended, reports := g.ended, slices.Clone(g.reports)
	g.stopRenewal = stop
	g.mu.Unlock()
	if ended {
		return nil, ErrEnded
	}
	if g.id == nil {
		g.parts, err = g.engine.renew(ctx, g.parts, later, reports, g.lease)
	} else {
		g.id.local = append(g.id.local, inLedgers(later)...)
		err = g.id.renew(ctx, g.parts, reports)
	}
	if len(g.parts) == 0 {
		return nil, err
	}
	g.alive.watchSlots(g.parts)
	return new(g.parts[0]), err
}

// Ending is how a grant's work has ended. The zero Ending commits all.
type Ending struct {
	Failed  bool
	Charged bool // though it has failed, budgets are charged as if it had not
	Lingers bool // though it has failed, its write may still land

	// Kept, if set, returns how much of a limit's amount was created or spent.
	Kept func(*store.Rule) int64
}

// End settles the grant, the first time that it is called. It does its work even if
// ctx is cancelled, and goes on in the background past ctx's deadline. It returns nil or an ErrOverrun.
func (g *Grant) End(ctx context.Context, how Ending) error {
	g.mu.Lock()
	again, stopRenewal := g.ended, g.stopRenewal
	g.ended = true
	g.mu.Unlock()
	if again {
		return nil
	}
	if stopRenewal != nil {
		stopRenewal() // If the store is silent, it would keep the caller past its deadline.
		g.renewing.Lock()
		g.renewing.Unlock() //nolint:staticcheck // it only waits: no renewal begins any more
	}
	g.alive.stop()

	parts, op := g.parts, OpCommit
	if how.Failed {
		op = OpCancel
	}
	if g.id != nil {
		return g.id.end(g.tag(ctx), op, parts, &closing{Ending: how, reports: g.reports})
	}
	for _, r := range g.reports {
		if r.Rule.Kind.Metered && !slices.ContainsFunc(parts, func(p store.Part) bool { return p.Is(r.Counter) }) {
			parts = append(parts, store.Part{Counter: r.Counter}) // Nothing was reserved, but it is still charged.
			Order(parts)
		}
	}
	if apportion(parts, g.reports, &how); how.Lingers && slices.ContainsFunc(parts, lingers) {
		start := g.engine.Now()
		g.engine.linger(ctx, slices.DeleteFunc(slices.Clone(parts), func(p store.Part) bool { return !lingers(p) }), g.mayDraw)
		g.engine.reportEnd(ctx, start, op, &parts[0], nil)
		parts, op = slices.DeleteFunc(slices.Clone(parts), lingers), ""
	}
	return g.engine.end(ctx, op, parts, g.mayDraw)
}

// Reusable reports whether nothing refers to the grant any more. Call it after End.
func (g *Grant) Reusable() bool { return !g.alive.touched }

// apportion sets what each part has used, and has it committed if its source must know.
func apportion(parts []store.Part, reports []report, how *Ending) {
	for i := range parts {
		p, kind := &parts[i], parts[i].Rule.Kind
		switch r := reportFor(reports, p.Rule); {
		case kind.Slots || how.Failed && !kind.Metered:
			p.Used = 0
		case r != nil:
			p.Used = shareOf(parts, i, r.used)
		case !kind.Leased:
			p.Used = p.Taken()
		case how.Failed && !how.Charged:
			p.Used = 0
		case how.Kept != nil:
			p.Used = shareOf(parts, i, how.Kept(p.Rule))
		default:
			p.Used = p.Amount
		}
		if p.Action = store.None; p.Source != nil || p.Ticket.Leased || kind.Metered && p.Used != p.Taken() {
			p.Action = store.Commit
		}
	}
}

// shareOf returns one part's share of a total. A grant that has grown may have several
// parts on a counter. They are filled in order, and on a metered limit the last takes any excess.
func shareOf(parts []store.Part, part int, total int64) int64 {
	p, last := &parts[part], true
	for i := range parts {
		if i < part && parts[i].Is(p.Counter) {
			total -= parts[i].Amount
		} else if i > part && parts[i].Is(p.Counter) {
			last = false
		}
	}
	if last && p.Rule.Kind.Metered {
		return max(0, total)
	}
	return max(0, min(total, p.Amount))
}
