package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

var errCommitLate = fmt.Errorf("%w: %w: %w", ErrOverrun, ErrUnavailable, context.DeadlineExceeded)

// Settler ends grants. It does its work even if the caller's context is cancelled,
// and goes on in the background past the caller's deadline.
type Settler struct {
	cfg      *Config
	reader   *Reader
	fallback *fallback
	outbox   *outbox

	background atomic.Int64 // the endings that their callers have not waited for
}

// End settles holds whose Used is set, and reports op to the observer unless it is
// empty. It returns nil or an ErrOverrun.
func (s *Settler) End(ctx context.Context, op Op, holds []Hold) error {
	var held, sends bool
	for i := range holds {
		h := &holds[i]
		_, send := h.ending(store.Commit)
		held, sends = held || send || h.Ticket.Held() || h.local != nil, sends || send || h.local != nil
	}
	switch {
	case !held:
		return nil
	case !sends:
		s.reportEnd(ctx, s.cfg.Now(), op, holds, nil)
		return nil
	case !s.mayOutlast(ctx):
		return s.end(ctx, op, holds, nil) // This spares the usual case a goroutine.
	}

	var confirmed atomic.Bool
	confirmed.Store(!slices.ContainsFunc(holds, func(h Hold) bool { return h.needsConfirming() }))
	err := s.finish(ctx, errCommitLate, func(ctx context.Context) error { return s.end(ctx, op, holds, &confirmed) })
	if errors.Is(err, errCommitLate) && confirmed.Load() {
		return nil
	}
	return err
}

// finish is [flight.Finish] for work that AwaitEndings waits for.
func (s *Settler) finish(ctx context.Context, late error, work func(context.Context) error) error {
	s.background.Add(1)
	return flight.Finish(ctx, late, func(ctx context.Context) error {
		defer s.background.Add(-1)
		return work(ctx)
	})
}

// mayOutlast reports whether a call of the store can take longer than the caller has.
func (s *Settler) mayOutlast(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && s.cfg.LongestCall > 0 && time.Until(deadline) < s.cfg.LongestCall
}

// needsConfirming reports whether something was created that could pass a cap.
func (h *Hold) needsConfirming() bool {
	return h.Rule.Kind.Counted && !h.Rule.Shadow && h.Used > 0 && (h.Ticket.Leased || h.local != nil)
}

func (s *Settler) reportEnd(ctx context.Context, start time.Time, op Op, holds []Hold, outage error) {
	if op != "" {
		s.cfg.ReportEnd(ctx, start, op, &holds[0], outage)
	}
}

// end sets confirmed, if it is not nil, as soon as no cap is in doubt.
func (s *Settler) end(caller context.Context, op Op, holds []Hold, confirmed *atomic.Bool) error {
	ctx, start := detach(caller), s.cfg.Now()
	own, global := splitGlobal(holds, (*Hold).global)
	doubted, outage := s.settle(ctx, start, own)
	if len(global) > 0 {
		if confirmed != nil && len(doubted) == 0 && !slices.ContainsFunc(global, func(h Hold) bool { return h.needsConfirming() }) {
			confirmed.Store(true)
		}
		more, err := s.settle(ctx, start, global)
		doubted, outage = append(doubted, more...), cmp.Or(outage, err)
	}
	if len(doubted) == 0 {
		s.reportEnd(ctx, start, op, holds, outage)
		return nil
	}
	// A check can wait for the database, so any deadline of the caller's counts.
	return s.finish(caller, errCommitLate, func(ctx context.Context) error {
		overrun := s.checkAll(ctx, start, doubted)
		if overrun == nil {
			s.reportEnd(ctx, start, op, holds, outage)
		}
		return overrun
	})
}

// settle ends holds that share a hash tag. It returns the counters on which the
// store may not have held room for the work, and the store's error if any.
func (s *Settler) settle(ctx context.Context, start time.Time, holds []Hold) (doubted []*Target, err error) {
	var (
		few    [4]*Hold
		queued error
		ended  int64 // if a budget is concerned
	)
	sent, endings := few[:0], make([]store.Ending, 0, len(holds))
	for i := range holds {
		h := &holds[i]
		if h.Rule.Kind.Periodic {
			ended = s.outbox.budgets.now()
		}
		if h.local != nil {
			h.local.end(h.Used)
			doubted = s.doubt(ctx, doubted, h, true)
		}
		switch e, send := h.ending(store.Commit); {
		case !send:
		case !h.Ticket.Held() && s.outbox.endings.Has(h.Key):
			queued = cmp.Or(queued, s.outbox.addUsage(ctx, h, e))
		default:
			sent, endings = append(sent, h), append(endings, e)
		}
	}
	if len(endings) == 0 {
		return doubted, queued
	}

	receipts, err := s.cfg.Store.Settle(ctx, endings)
	for i := 0; err != nil && i < len(sent); i++ {
		endings[i].Ended = ended // Only a retry needs it: the store knows its own time better.
		s.outbox.retry(sent[i].Target, endings[i])
		if sent[i].needsConfirming() { // For the others, the outbox finds out.
			doubted = s.doubt(ctx, doubted, sent[i], false)
		}
	}
	for _, receipt := range receipts {
		h := sent[receipt.Index]
		if receipt.State == nil {
			doubted = s.doubt(ctx, doubted, h, true)
			continue
		}
		s.cfg.reportSettlement(ctx, start, h.Target, h.Used, receipt.State)
		behind := s.outbox.budgets.see(h.Target, receipt.State, h.Used)
		if (receipt.Lost || h.unseen) && h.Used > 0 && !h.Rule.Shadow && (behind || inDoubt(receipt.State)) {
			doubted = append(doubted, h.Target)
		}
	}
	return doubted, cmp.Or(err, queued)
}

// inDoubt reports whether a budget may be over its limit.
func inDoubt(s *store.State) bool { return s.LastRecount == 0 || s.Outdated || s.Bound > s.Max }

// doubt handles a cap's hold that the store did not keep to the end. If something was
// created, it adds the counter to doubted, for a check. Otherwise it marks the count
// stale: even a create that says it failed may have landed after the last recount.
func (s *Settler) doubt(ctx context.Context, doubted []*Target, h *Hold, mayBeUp bool) []*Target {
	switch {
	case !h.Rule.Kind.Counted:
	case h.needsConfirming():
		if !slices.ContainsFunc(doubted, func(t *Target) bool { return t.Key == h.Key }) {
			return append(doubted, h.Target)
		}
	case mayBeUp:
		_ = s.outbox.markStaleNow(ctx, h.Target) // What fails stays queued.
	default:
		s.outbox.markStale(h.Target)
	}
	return doubted
}

func (s *Settler) checkAll(ctx context.Context, start time.Time, doubted []*Target) (overrun error) {
	for _, t := range doubted {
		overrun = cmp.Or(overrun, s.check(ctx, start, t))
	}
	return overrun
}

// check finds out, by a recount that begins now, whether there was room for
// work that the store did not see. It returns nil or an ErrOverrun.
func (s *Settler) check(ctx context.Context, start time.Time, t *Target) error {
	var r Reading
	readings, err := s.reader.read(ctx, []Target{*t}, forCheck)
	switch {
	case err == nil:
		r = readings[0]
	case t.Rule.Kind.Periodic: // It has been charged, so the store has missed nothing.
	case !isOutage(err):
		_ = s.outbox.markStaleNow(ctx, t)
	default:
		if s.outbox.markStale(t); !s.cfg.RequireStore {
			r, err = s.fallback.countAlone(ctx, t)
		}
	}

	e := Event{Op: OpCommit, Outcome: outcomeOverrun, Start: start, Target: t, Amount: t.Amount}
	switch {
	case err != nil:
		e.Err = fmt.Errorf("%w: %w: %v could not be recounted: %w", ErrOverrun, ErrUnavailable, t, err)
	// A reserves; the key is lost; B takes the last slot; A lands. The count is
	// within the limit, and only B's reservation shows that it will not stay so.
	case r.Used+r.Reserved > r.Max:
		e.Usage = r.Usage
		e.Err = fmt.Errorf("%w: %v: %d used and %d reserved of %d", ErrOverrun, t, r.Used, r.Reserved, r.Max)
	default:
		return nil
	}
	s.cfg.emit(ctx, e)
	return e.Err
}

// RollBack gives back what was taken for work that will never run.
func (s *Settler) RollBack(ctx context.Context, holds []Hold) {
	var targets []Target
	for i := range holds {
		h := &holds[i]
		if h.local != nil {
			h.local.rollBack()
		} else if e, send := h.ending(store.Rollback); send {
			s.outbox.abandon(e)
			targets = append(targets, *h.Target)
		}
	}
	_ = s.outbox.flush(ctx, targets) // What fails stays queued.
}

// Release notes that the targets' amounts were deleted, and tells the observer.
// It returns only an error that is no outage.
func (s *Settler) Release(ctx context.Context, start time.Time, tenant string, targets []Target) error {
	release := func(ctx context.Context) error {
		own, global := splitGlobal(targets, (*Target).global)
		e := RequestEvent(OpRelease, start, tenant, targets)
		if e.Err = cmp.Or(s.release(ctx, own), s.release(ctx, global)); isOutage(e.Err) {
			e.Outcome = outcomeFallback
		} else if e.Err != nil {
			e.Err = fmt.Errorf("%w: %w", ErrUnavailable, e.Err)
		}
		if s.cfg.emit(ctx, e); e.Outcome == outcomeFallback {
			return nil
		}
		return e.Err
	}
	if s.mayOutlast(ctx) {
		return s.finish(ctx, nil, release)
	}
	return release(detach(ctx))
}

func (s *Settler) release(ctx context.Context, targets []Target) error {
	if len(targets) == 0 {
		return nil
	}
	claims := make([]store.Claim, len(targets))
	for i := range targets {
		claims[i] = targets[i].claim()
	}
	err := s.cfg.Store.Release(ctx, claims)
	for i := range targets {
		if t := &targets[i]; isOutage(err) && s.outbox.hasRoomFor(t) { // Otherwise RecheckAfter makes up for it.
			s.outbox.markStale(t)
		}
	}
	return err
}

// Flush delivers every write that the store has missed.
func (s *Settler) Flush(ctx context.Context) error { return s.outbox.flushAll(ctx) }

// AwaitEndings waits for the endings that go on in the background.
func (s *Settler) AwaitEndings(ctx context.Context) error {
	var poll flight.Poller
	for s.background.Load() > 0 {
		if err := poll.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}
