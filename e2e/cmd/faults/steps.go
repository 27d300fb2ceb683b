package main

// The steps that faults are made of.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// hold keeps a fault in place while all tenants create.
func (t *trial) hold() error { return t.holdWith(t.length, worker.Orders{}) }

func (t *trial) holdWith(length time.Duration, orders worker.Orders) error {
	orders.AllTenants = true
	if err := t.order(orders); err != nil {
		return err
	}
	time.Sleep(length)
	defer time.Sleep(moment / 3) // for the idle tenants' last creates to end
	return t.order(worker.Orders{})
}

// span runs the steps in order, and returns the time that they took.
func span(steps ...func() error) (history.Span, error) {
	from := time.Now()
	err := inOrder(steps...)
	return history.Span{From: from, To: time.Now()}, err
}

func inOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// lose runs steps that make Redis forget reservations.
func (t *trial) lose(steps ...func() error) error {
	loss, err := span(steps...)
	t.note(func(h *history.History) { h.Losses = append(h.Losses, loss) })
	return err
}

// outage records that the failure was certain during the steps.
func (t *trial) outage(o history.Outage, steps ...func() error) (err error) {
	o.Span, err = span(steps...)
	t.note(func(h *history.History) { h.Outages, t.healed = append(h.Outages, o), o.To })
	return err
}

// suffer breaks something, holds while all tenants create, and mends it.
func (t *trial) suffer(o history.Outage, breakIt func() error, mend ...func() error) error {
	return t.sufferFor(t.hold, o, breakIt, mend...)
}

// sufferFor breaks something, holds, and mends it. While it is being mended, calls may go either way.
func (t *trial) sufferFor(hold func() error, o history.Outage, breakIt func() error, mend ...func() error) error {
	if err := breakIt(); err != nil {
		return err
	}
	began := time.Now()
	felt := func() error { // A slow machine may need longer than hold for that.
		if t.overlapping {
			return nil
		}
		return await(func() error {
			soFar := o
			soFar.Span = history.Span{From: began.Add(moment / 3), To: time.Now()}
			return judge.Felt(soFar, t.soFar().Creates)
		})
	}
	if err := t.outage(o, hold, felt); err != nil {
		return err
	}
	o.Failure = history.RedisUnsteady
	return t.outage(o, mend...)
}

// holdUntil keeps a fault in place until it has left a trace, without which the trial would prove nothing.
func (t *trial) holdUntil(orders worker.Orders, trace func() error) error {
	orders.AllTenants = true
	return inOrder(
		func() error { return t.order(orders) },
		func() error { return await(trace) },
		func() error { return t.holdWith(t.length, orders) },
	)
}

// some returns the trace of a create that matches.
func (t *trial) some(trace string, match func(*history.Create) bool) func() error {
	return func() error {
		if !slices.ContainsFunc(t.soFar().Creates, match) {
			return errors.New("the fault did not take hold: no " + trace)
		}
		return nil
	}
}

// repeatedly runs a step at intervals for the length of a fault, while all tenants create.
func (t *trial) repeatedly(interval time.Duration, step func() error) error {
	if err := t.order(worker.Orders{AllTenants: true}); err != nil {
		return err
	}
	for start := time.Now(); time.Since(start) < t.length; {
		if err := inOrder(pause(interval), step); err != nil {
			return err
		}
	}
	return t.order(worker.Orders{})
}

func await(ready func() error) error { return child.Await(patience, ready) }

func pause(d time.Duration) func() error {
	return func() error {
		time.Sleep(d)
		return nil
	}
}

func command(server *redisproc.Server, args ...any) func() error {
	return func() error {
		if err := server.Do(args...).Err(); err != nil {
			return fmt.Errorf("%v: %w", args, err)
		}
		return nil
	}
}

func configure(server *redisproc.Server, setting string, value any) func() error {
	return command(server, "CONFIG", "SET", setting, value)
}
