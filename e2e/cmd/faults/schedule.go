package main

// Faults that follow and overlap each other.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// part is a part of the deployment. It has one fault at a time, while those of different parts overlap.
type part string

const (
	partRedis    part = "Redis"
	partNetwork  part = "network"
	partDatabase part = "database"
	partWorkers  part = "workers"
	partPlans    part = "plans"
	partCreates  part = "creates"
	partDeletes  part = "deletes"
)

// action is a fault, or a change in the load, that can run beside those of other parts.
type action struct {
	name string
	part part
	run  heldFault
}

// event is an action with its place in a schedule.
type event struct {
	action
	at, length time.Duration
}

// schedule is a list of events, in the order of their beginnings.
type schedule []event

// scenario returns one that plays the schedule.
func (s schedule) scenario(name string, setup history.Setup, habits worker.Habits) scenario {
	return scenario{
		name: name, deploy: standalone(), proxied: true, habits: habits, overlapping: true,
		setup: setup, fault: s.play,
	}
}

// play runs the events, each no earlier than its time and after the one before it on its part. It ends
// on the first plans, so that the tenants can be filled.
func (s schedule) play(ctx context.Context, t *trial) error {
	byPart := make(map[part][]int)
	for i, e := range s {
		byPart[e.part] = append(byPart[e.part], i)
	}
	ran := make([]history.Span, len(s))
	defer func() { t.story = s.describe(t, ran) }()

	var parts errgroup.Group
	for _, events := range byPart {
		parts.Go(func() (err error) {
			for _, i := range events {
				e := s[i]
				time.Sleep(time.Until(t.history.Start.Add(e.at)))
				ran[i], err = span(func() error { return e.run(ctx, t, pause(e.length)) })
				if err = cmp.Or(err, ctx.Err()); err != nil {
					return fmt.Errorf("%s: %w", e.name, err)
				}
			}
			return nil
		})
	}
	if err := parts.Wait(); err != nil {
		return err
	}
	for _, limit := range t.history.Limits {
		if !slices.ContainsFunc(t.soFar().Plans, func(p history.Plan) bool { return p.Limit == limit.Name }) {
			continue
		}
		if err := await(t.changePlan(ctx, limit.Name, limit.Max)); err != nil {
			return err
		}
	}
	t.healed = time.Now()
	return nil
}

// describe lists the events with the times at which they were due, and at which they ran.
func (s schedule) describe(t *trial, ran []history.Span) string {
	var text strings.Builder
	fmt.Fprintf(&text, "the schedule, with RefreshEvery %v and %+v:", t.history.RefreshEvery, t.habits)
	for i, e := range s {
		fmt.Fprintf(&text, "\n  at %5.2fs for %4.2fs (ran %7s to %7s)  %-8s  %s",
			e.at.Seconds(), e.length.Seconds(), t.history.Clock(ran[i].From), t.history.Clock(ran[i].To), e.part, e.name)
	}
	return text.String()
}
