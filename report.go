package rediscaps

import (
	"cmp"
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Report says what was really used of the limits with the given Unit or Name, by
// the Do, Middleware or interceptor of this limiter that ctx is inside. It does no
// I/O, and the last report stands, so a stream can report its total as it goes.
//
// When the work ends, the report replaces the amount that was reserved:
//
//   - A window or a budget is charged it, whether the work succeeded or failed.
//     Less than the estimate frees the rest. More is charged even past the limit.
//   - A cap commits it, if the work succeeded. More than was reserved is an
//     [ErrInvalid], and the cap then commits what was reserved.
//
// It is an [ErrConfig] outside such work, or for a name that the limiter lacks.
// For a limit that does not apply to the request it does nothing.
func (l *CountLimiter) Report(ctx context.Context, unit string, used int64) error {
	r, err := l.reservationOf(ctx, "Report")
	if err != nil {
		return err
	}
	return r.Report(unit, used)
}

// Report is [CountLimiter.Report] for the work of this reservation. End it with
// Commit or Cancel: after a report, CommitN and CommitFor are an [ErrConfig].
func (r *Reservation) Report(unit string, used int64) (err error) {
	if r == nil || r.limiter == nil {
		return nil
	}
	if err := cmp.Or(r.checkUnit("Report", unit), checkAmount(used)); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.grant.Ended() {
		return errAfterEnd("Report")
	}
	r.reported = true
	for _, rule := range r.rules.rules {
		if !isCalled(rule, unit) {
			continue
		}
		// One limit's error must not cost the others their report.
		if failure := r.report(rule, used); !rule.Shadow {
			err = cmp.Or(err, failure)
		}
	}
	return err
}

func (r *Reservation) checkUnit(method, unit string) error {
	if !r.rules.has(unit) && !r.limiter.core.rules.Load().has(unit) {
		return configErrorf("%s names %q, which is not the Unit or Name of one of the limiter's limits", method, unit)
	}
	return nil
}

func (r *Reservation) report(rule *store.Rule, used int64) error {
	c, err := r.rules.match(rule, &r.req, false)
	if c.Rule == nil {
		return err
	}
	r.grant.Report(c, used)
	if reserved, _ := r.req.amountOf(rule); rule.Kind.Counted && used > reserved {
		return invalidErrorf("cannot report %d of a reservation for %d on the cap %q", used, reserved, rule.Name)
	}
	return nil
}
