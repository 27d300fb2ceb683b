package quota

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Renew restarts the leases of holds, and folds each of the later holds into the
// last on its counter. It returns the holds that remain. An error about a shadow
// is dropped.
func (a *Admitter) Renew(ctx context.Context, holds, later []Hold) (_ []Hold, err error) {
	for i := len(holds) - 1; i >= 0; i-- {
		h := &holds[i]
		var next *Hold
		at := slices.IndexFunc(later, func(next Hold) bool { return h.canFold(&next) })
		if at >= 0 {
			next = &later[at]
		}
		failure := a.renew(ctx, h, next)
		if failure == nil && next != nil {
			h.Amount += next.Amount
			later = slices.Delete(later, at, at+1)
		} else if h.Rule.Kind.Slots && IsLost(failure) {
			failure = a.retakeSlots(ctx, h, failure)
		}
		if !h.Rule.Shadow {
			err = cmp.Or(err, failure)
		}
	}
	for i := range later {
		holds = append(foldPast(holds, &later[i]), later[i])
	}
	return holds, err
}

// foldPast folds into one the charges whose buckets had left the window when next was
// granted. So work that keeps growing has no more holds than the limit has buckets.
func foldPast(holds []Hold, next *Hold) []Hold {
	if !next.Rule.Kind.Buckets {
		return holds
	}
	kept, first := holds[:0], -1
	for _, h := range holds {
		switch past := h.sameClaim(next) && h.Ticket.Charged && h.bucketEnd()+h.Rule.Window <= next.Ticket.At; {
		case past && first >= 0:
			kept[first].Amount += h.Amount
			continue
		case past:
			first = len(kept)
		}
		kept = append(kept, h)
	}
	return kept
}

func (h *Hold) bucketEnd() time.Duration { return h.Rule.BucketEnd(h.Ticket.At) }

// canFold reports whether one hold can stand for both.
func (h *Hold) canFold(next *Hold) bool {
	return h.sameClaim(next) && (!h.Rule.Kind.Buckets || h.bucketEnd() == next.bucketEnd())
}

// sameClaim reports whether both holds have the same sort of claim on one counter.
func (h *Hold) sameClaim(next *Hold) bool {
	return next.Key == h.Key && (next.local == nil) == (h.local == nil) &&
		next.Ticket.Leased == h.Ticket.Leased && next.Ticket.Charged == h.Ticket.Charged && next.Ticket.Epoch == h.Ticket.Epoch
}

type leaseLost struct{ target *Target }

func (e leaseLost) Error() string { return fmt.Sprintf("%v: %v", ErrLeaseLost, e.target) }
func (leaseLost) Unwrap() error   { return ErrLeaseLost }

// IsLost reports whether an error of Renew says that the store has dropped a hold.
func IsLost(err error) bool {
	_, lost := err.(leaseLost) //nolint:errorlint // it is fresh from renew
	return lost
}

func (a *Admitter) renew(ctx context.Context, h, later *Hold) (err error) {
	var (
		held    = true
		local   *localHold
		renewal = store.Renewal{Report: store.NoCount}
		sent    = time.Now()
	)
	if later != nil {
		local, renewal.Later = later.local, &later.Ticket
	}
	if h.Progress != nil {
		renewal.Report = *h.Progress
	}
	switch {
	case h.local != nil:
		held = h.local.renew(a.cfg.Lease, local)
	case h.Ticket.Leased:
		h.Ticket.Renewed = true // Even if the reply is lost.
		if held, err = a.cfg.Store.Renew(ctx, h.counter(), h.Ticket, renewal); err != nil {
			return err
		}
	}
	if !held {
		return leaseLost{h.Target}
	}
	if h.slot != nil {
		h.slot.renewed = sent
	}
	return nil
}

// retakeSlots takes a concurrent limit's lost slots again, if there is room.
func (a *Admitter) retakeSlots(ctx context.Context, h *Hold, lost error) error {
	target := *h.Target
	target.Amount = h.Amount
	again, err := a.takeInStore(ctx, false, []Target{target}, nil, nil)
	switch {
	case err == nil:
		h.Ticket, h.slot = again[0].Ticket, again[0].slot
		return nil
	case AsRefusal(err) == nil:
		return err
	case h.slot != nil:
		h.slot.lost = true
	}
	return lost
}
