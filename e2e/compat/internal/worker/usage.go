//go:build !released

package worker

import (
	"context"

	"github.com/rediscaps/rediscaps"
)

// Report has each held reservation report the amount for the limit.
func (w *Worker) Report(used Amount, _ *None) error {
	return w.eachHeld(func(reservation *rediscaps.Reservation, _ context.Context) error {
		return reservation.Report(used.Limit, used.N)
	})
}

// Spend tries n charges at once.
func (w *Worker) Spend(n int, granted *int) (err error) {
	*granted, err = race(n, func(ctx context.Context) error { return w.limiter.Spend(ctx, request) })
	return err
}

// Amount is the argument of Report.
type Amount struct {
	Limit string
	N     int64
}
