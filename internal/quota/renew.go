package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/store"
)

// renew restarts the leases of parts, and folds each of the later parts into the last
// on its counter. It returns the parts that remain.
func (e *Engine) renew(ctx context.Context, parts, later []store.Part, reports []report, lease time.Duration) (_ []store.Part, err error) {
	sent, later := time.Now(), slices.Clone(later)
	for i := range slices.Backward(parts) {
		p, extra := &parts[i], parts[i].Extras()
		if at := slices.IndexFunc(later, func(next store.Part) bool { return canFold(p, &next) }); at >= 0 {
			extra.Later, later = new(later[at]), slices.Delete(later, at, at+1)
			p.Extra = &extra
		}
		if askRenewal(parts, i, reports); p.Source != nil && p.Action != store.None {
			_ = p.Source.Apply(ctx, store.Step{Parts: parts[i : i+1], Lease: lease}) // Only the store can fail.
		}
	}
	own, global := split(parts)
	for _, some := range [][]store.Part{own, global} {
		failure := e.send(ctx, store.Step{Parts: some, Lease: lease})
		for i := range some {
			apart, failure := e.afterRenewal(ctx, &some[i], sent, lease, failure)
			if apart != nil {
				later = append(later, *apart)
			}
			if binding(some[i].Rule) {
				err = cmp.Or(err, failure)
			}
		}
	}
	for i := range later {
		parts = append(foldPast(parts, &later[i]), later[i])
	}
	Order(parts)
	return parts, err
}

// askRenewal sets a part's action, if it has a lease. A budget's first reservation stores
// the report, less what earlier parts have been charged of that.
func askRenewal(parts []store.Part, part int, reports []report) {
	p := &parts[part]
	if !p.Ticket.Leased || p.Ticket.Kept {
		return
	}
	p.Action, p.Used, p.Ticket.Renewed = store.Renew, store.NoCount, true // Even if the reply is lost.
	r := reportFor(reports, p.Rule)
	if r == nil || !p.Rule.Kind.Periodic {
		return
	}
	used := r.used
	for _, earlier := range parts[:part] {
		if earlier.Is(p.Counter) && earlier.Ticket.Leased {
			return
		} else if earlier.Is(p.Counter) {
			used -= earlier.Taken()
		}
	}
	p.Used = max(0, used)
}

// afterRenewal returns the later part that could not be folded into p, if any, and why p was not renewed.
func (e *Engine) afterRenewal(ctx context.Context, p *store.Part, sent time.Time, lease time.Duration, failure error) (apart *store.Part, err error) {
	extra := p.Extras()
	apart, extra.Later = extra.Later, nil
	switch {
	case p.Action != store.None:
		p.Action, err = store.None, failure
	case p.Lost && p.Ticket.Leased:
		err = fmt.Errorf("%w: %v", ErrLeaseLost, p.Counter)
	default:
		if !extra.Renewed.IsZero() {
			extra.Renewed = sent
		}
		if apart != nil {
			p.Amount, apart = p.Amount+apart.Amount, nil
		}
	}
	if p.Extra = &extra; p.Rule.Kind.Slots && errors.Is(err, ErrLeaseLost) {
		// A concurrent limit's slots are taken again, if there is room.
		again := []store.Part{{Counter: p.Counter, Amount: p.Amount}}
		if failure := e.takeInStore(ctx, &Request{Lease: lease}, again, nil); failure == nil {
			*p, err = again[0], nil
		} else if store.AsRefusal(failure) == nil {
			p.Lost, err = false, failure // The next renewal finds out.
		}
	}
	return apart, err
}

// foldPast folds into one the charges whose buckets had left the window when next was
// granted. So work that keeps growing has no more parts than the limit has buckets.
func foldPast(parts []store.Part, next *store.Part) []store.Part {
	if !next.Rule.Kind.Buckets {
		return parts
	}
	kept, first := parts[:0], -1
	for _, p := range parts {
		switch past := alike(&p, next) && p.Ticket.Charged && bucketEnd(&p)+p.Rule.Window <= next.Ticket.At; {
		case past && first >= 0:
			kept[first].Amount += p.Amount
			continue
		case past:
			first = len(kept)
		}
		kept = append(kept, p)
	}
	return kept
}

func bucketEnd(p *store.Part) time.Duration { return p.Rule.BucketEnd(p.Ticket.At) }

// canFold reports whether one part can stand for both.
func canFold(p, next *store.Part) bool {
	return alike(p, next) && (!p.Rule.Kind.Buckets || bucketEnd(p) == bucketEnd(next))
}

// alike reports whether both parts have the same sort of ticket on one counter.
func alike(p, next *store.Part) bool {
	return next.Is(p.Counter) && !prefetch.IsDrawn(p) && !p.Ticket.Kept && (next.Source == nil) == (p.Source == nil) &&
		next.Ticket.Leased == p.Ticket.Leased && next.Ticket.Charged == p.Ticket.Charged && next.Ticket.Epoch == p.Ticket.Epoch
}
