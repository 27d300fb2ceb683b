package api

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

type ending struct {
	ID      string `json:"id"`
	Overrun bool   `json:"overrun,omitempty"`
}

func (s *Service) commit(w http.ResponseWriter, r *http.Request, c *call) error {
	return s.end(w, r, c, (*rediscaps.Reservation).Commit)
}

func (s *Service) cancel(w http.ResponseWriter, r *http.Request, c *call) error {
	return s.end(w, r, c, (*rediscaps.Reservation).Cancel)
}

func (s *Service) end(w http.ResponseWriter, r *http.Request, c *call, how func(*rediscaps.Reservation, context.Context) error) error {
	if err := cmp.Or(c.needID(), c.checkUsed()); err != nil {
		return err
	}
	ctx := context.WithoutCancel(r.Context()) // The work has ended, even if its client does not wait to hear so.
	held, err := c.limiter.Find(ctx, rediscaps.For(c.tenant).ID(*c.id))
	if err == nil {
		err = c.report(held)
	}
	if err == nil {
		err = how(held, ctx)
	}
	overrun := errors.Is(err, rediscaps.ErrOverrun)
	if duplicate, ok := errors.AsType[*rediscaps.DuplicateError](err); overrun || ok && !duplicate.Running {
		err = nil
	}
	if err := s.unlessUnlimited(ctx, c, err); err != nil {
		return err
	}
	return writeOK(w, ending{ID: *c.id, Overrun: overrun})
}

// report tells the reservation what was really used. As in a charge, a limit's name goes
// before its unit, and "amount" is for the other limits that have no unit.
func (c *call) report(held *rediscaps.Reservation) error {
	var units, names []error
	for _, l := range c.limits {
		if n, ok := c.amounts[l.Unit]; ok {
			units = append(units, held.Report(l.Unit, int64(n)))
		}
	}
	for _, l := range c.limits {
		if n, ok := c.amounts[l.Name]; ok && l.Name != l.Unit {
			names = append(names, held.Report(l.Name, int64(n)))
		} else if c.amount != nil && l.Unit == "" {
			names = append(names, held.Report(l.Name, int64(*c.amount)))
		}
	}
	return errors.Join(append(units, names...)...)
}

// checkUsed refuses an "amount" that can only be meant for a limit with a unit, which would be charged its
// estimate instead. A concurrent limit is charged nothing, but its slots may be repeated beside "amounts".
func (c *call) checkUsed() error {
	unit := slices.IndexFunc(c.limits, func(l rediscaps.Limit) bool { return l.Unit != "" })
	takesAmount := func(l rediscaps.Limit) bool { return l.Unit == "" && (!l.Concurrent || len(c.amounts) > 0) }
	if c.amount == nil || unit < 0 || slices.ContainsFunc(c.limits, takesAmount) {
		return nil
	}
	return invalidf(`no limit in %q is charged the "amount", so give "amounts": {%q: n} in its place`, c.name, c.limits[unit].Unit)
}

func (s *Service) extend(w http.ResponseWriter, r *http.Request, c *call) error {
	if err := c.needID(); err != nil {
		return err
	}
	_, err := c.limiter.Resume(r.Context(), c.request())
	if err := s.unlessUnlimited(r.Context(), c, err); err != nil {
		return err
	}
	return writeOK(w, ending{ID: *c.id})
}

func (c *call) needID() error {
	if c.id == nil {
		return invalidf("the id is missing")
	}
	return checkID("id", *c.id)
}

// explainID gives the library's ErrNotFound, which has no detail, its cause.
func (c *call) explainID(err error) error {
	if errors.Is(err, rediscaps.ErrNotFound) && !errors.Is(err, rediscaps.ErrUnavailable) {
		return problemf(http.StatusNotFound, "The tenant %s has no request with the id %s, or it was cancelled or is too old.", quote(c.tenant), quote(*c.id))
	}
	return err
}

// unlessUnlimited returns err, unless it is about a reservation that had nothing to hold.
func (s *Service) unlessUnlimited(ctx context.Context, c *call, err error) error {
	if errors.Is(err, rediscaps.ErrNotFound) && s.unlimited.has(ctx, c) {
		return nil
	}
	return c.explainID(err)
}

// unlimitedIDs remembers the reservations to which no limit applied. A limiter keeps nothing of
// those, yet their commits must succeed, while that of a mistyped id must not.
type unlimitedIDs struct{ limiter *rediscaps.CountLimiter }

const unlimitedNamespace = "(unlimited)"

func newUnlimitedIDs(store *storage.Store) (unlimitedIDs, error) {
	limiter, err := store.NewLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: unlimitedNamespace, Name: "reservations", Max: rediscaps.MaxAmount, Window: time.Minute}},
	})
	return unlimitedIDs{limiter}, err
}

// request names the call by a hash, so that a purge has nothing to erase here.
func (unlimitedIDs) request(c *call) rediscaps.Request {
	return rediscaps.For("all").ID(fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q%q%q", c.name, c.tenant, *c.id))))
}

func (u unlimitedIDs) add(ctx context.Context, c *call) error {
	if err := u.limiter.Spend(ctx, u.request(c)); !errors.Is(err, rediscaps.ErrDuplicate) {
		return err
	}
	return nil
}

func (u unlimitedIDs) has(ctx context.Context, c *call) bool {
	_, err := u.limiter.Find(ctx, u.request(c))
	return errors.Is(err, rediscaps.ErrDuplicate)
}
