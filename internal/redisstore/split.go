package redisstore

import (
	"context"
	"errors"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// While a Cluster moves a slot, a tenant's keys are on two servers, and only a script
// with one key runs. This file does a step on several counters one by one.

// mustSplit is false for a step with a record, which must stay atomic.
func mustSplit(err error, step store.Step) bool {
	return err != nil && len(step.Parts) > 1 && step.Record == nil && errors.Is(err, link.ErrSlotMoving)
}

// single returns the step for one of the parts.
func single(step store.Step, part int) store.Step {
	step.Parts = step.Parts[part : part+1]
	return step
}

func oneByOne(ctx context.Context, step store.Step, do func(context.Context, store.Step) error) error {
	for i := range step.Parts {
		if err := do(ctx, single(step, i)); err != nil {
			return err
		}
	}
	return nil
}

// takeOneByOne rolls back what it has taken, unless it gets all.
func (s *Store) takeOneByOne(ctx context.Context, step store.Step) (bool, error) {
	var undo []store.Part
	for i := range step.Parts {
		granted, err := s.Take(ctx, single(step, i))
		if p := &step.Parts[i]; granted {
			if p.Ticket.Held() {
				undo = append(undo, store.Part{Counter: p.Counter, Ticket: p.Ticket, Action: store.Rollback, Amount: p.Amount})
			}
			continue
		}
		if s.Apply(ctx, store.Step{Parts: undo}) != nil {
			for _, p := range undo {
				step.Abandon(p)
			}
		}
		for j := 0; j < len(step.Parts) && err == nil; j++ { // They get what one refusal of all would give.
			if step.Parts[j].Ticket = (store.Ticket{}); j != i {
				err = s.Read(ctx, single(step, j))
			}
		}
		return false, err
	}
	return true, nil
}
