package quota

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Op has the values of the public type of that name.
type Op string

// Outcome has the values of the public type of that name.
type Outcome string

// The operations that this package reports.
const (
	OpReserve  Op = "reserve"
	OpCommit   Op = "commit"
	OpSettle   Op = "settle"
	OpPrefetch Op = "prefetch"
	OpRelease  Op = "release"
	OpRecount  Op = "recount"
	OpNotice   Op = "notice"
)

const (
	outcomeGranted       Outcome = "granted"
	outcomeShadowRefused Outcome = "shadow_refused"
	outcomeFallback      Outcome = "fallback"
	outcomeOverrun       Outcome = "overrun"
	outcomeDiscarded     Outcome = "discarded"
)

// Event is what the observer is told. An empty Outcome follows from Err.
type Event struct {
	Op      Op
	Outcome Outcome
	Start   time.Time

	// Target is the counter concerned. An event about a whole request may have
	// none, and then names the Tenant.
	Target *Target
	Tenant string

	Usage  store.Usage
	Period store.Period
	Amount int64
	Drift  int64
	Rise   Rise
	Err    error
}

// Rise is how far an event took its counter towards the limit, for the warning
// marks. Unless it is Known, that follows from a grant's amount.
type Rise struct {
	Known    bool
	From, To int64
}

// Now returns the time to measure an event from. The clock is read only if the
// observer wants every event.
func (cfg *Config) Now() time.Time {
	if !cfg.Verbose {
		return time.Time{}
	}
	return cfg.began.Add(time.Since(cfg.began)) // This reads one clock, and time.Now two.
}

func (cfg *Config) emit(ctx context.Context, e Event) {
	if cfg.Verbose || e.Err != nil || e.Drift != 0 {
		cfg.Observer(ctx, e)
	}
}

// RequestEvent starts an event about a whole request, under its first counter.
func RequestEvent(op Op, start time.Time, tenant string, targets []Target) Event {
	e := Event{Op: op, Start: start, Tenant: tenant, Target: FirstEnforced(targets)}
	if e.Target != nil {
		e.Amount = e.Target.Amount
	}
	return e
}

// ReportGrant tells the observer of a grant, with an event for each counter.
func (cfg *Config) ReportGrant(ctx context.Context, start time.Time, tenant string, holds []Hold) {
	if !cfg.Verbose {
		return
	}
	if len(holds) == 0 {
		cfg.Observer(ctx, Event{Op: OpReserve, Outcome: outcomeGranted, Start: start, Tenant: tenant})
	}
	for i := range holds {
		h := &holds[i]
		e := Event{
			Op: OpReserve, Outcome: outcomeGranted, Start: start, Target: h.Target,
			Usage: h.Usage, Period: h.Period, Amount: h.Amount,
		}
		// A budget's marks go by real usage, and a block's by the whole block.
		e.Rise.Known = h.Rule.Kind.Periodic || h.Block != 0
		if h.Rule.Shadow && h.Usage.Used+h.Usage.Reserved+h.Need()-h.Amount > h.Usage.Max {
			e.Outcome = outcomeShadowRefused
		}
		cfg.Observer(ctx, e)
		if h.spent != nil {
			cfg.reportSettlement(ctx, start, h.Target, h.Amount, h.spent)
		}
	}
}

// ReportEnd tells the observer that a grant has ended, under its first counter.
func (cfg *Config) ReportEnd(ctx context.Context, start time.Time, op Op, first *Hold, outage error) {
	if !cfg.Verbose && outage == nil {
		return
	}
	e := Event{Op: op, Start: start, Target: first.Target, Amount: first.Target.Amount, Err: outage}
	if outage != nil {
		e.Outcome = outcomeFallback
	}
	cfg.Observer(ctx, e)
}

// reportSettlement tells the observer what a budget was really charged.
func (cfg *Config) reportSettlement(ctx context.Context, start time.Time, t *Target, used int64, s *store.State) {
	e := Event{Op: OpSettle, Start: start, Target: t, Usage: s.Likely(t.Rule.Kind), Period: s.Period, Amount: used, Rise: Rise{Known: true}}
	if s.LastRecount != 0 { // Otherwise the limit is not known, and the next recount has the rise.
		e.Rise.From, e.Rise.To = s.Peak, e.Usage.Used
	}
	cfg.emit(ctx, e)
}
