package redisstore

import (
	"context"
	"errors"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// While a Cluster moves a slot, a tenant's keys are on two servers, and only a script
// with one key runs. This file does a step on several counters one by one.

func mustSplit(err error, counters int) bool {
	return counters > 1 && errors.Is(err, link.ErrSlotMoving)
}

func oneByOne(claims []store.Claim, step func(one []store.Claim) error) error {
	for i := range claims {
		if err := step(claims[i : i+1]); err != nil {
			return err
		}
	}
	return nil
}

// reserveOneByOne rolls back what it has taken, unless it gets all.
func (s *Store) reserveOneByOne(ctx context.Context, claims []store.Claim, options store.ReserveOptions) (bool, error) {
	var rollbacks []store.Ending
	for i := range claims {
		granted, err := s.Reserve(ctx, claims[i:i+1], options)
		if c := &claims[i]; granted {
			if c.Ticket.Held() {
				rollbacks = append(rollbacks, store.Ending{Counter: c.Counter, Ticket: c.Ticket, Action: store.Rollback, Amount: c.Amount})
			}
			continue
		}
		if len(rollbacks) > 0 {
			if _, err := s.Settle(ctx, rollbacks); err != nil {
				for _, e := range rollbacks {
					options.Abandon(e)
				}
			}
		}
		if err != nil {
			return false, err
		}
		return false, s.describeRefusal(ctx, claims, i)
	}
	return true, nil
}

// describeRefusal gives the claims the results that one script would have, had it refused them together.
func (s *Store) describeRefusal(ctx context.Context, claims []store.Claim, refused int) error {
	for i := range claims {
		if i == refused {
			continue
		}
		if err := s.Read(ctx, claims[i:i+1]); err != nil {
			return err
		}
		c := &claims[i]
		c.Ticket, c.Usage = store.Ticket{}, c.State.Likely(c.Rule.Kind)
	}
	return nil
}

func (s *Store) endOneByOne(ctx context.Context, command *link.Command[endOp], endings []store.Ending) (receipts []store.Receipt, _ error) {
	for i := range endings {
		more, err := s.end(ctx, command, endings[i:i+1])
		if err != nil {
			return nil, err
		}
		for _, receipt := range more {
			receipt.Index = i
			receipts = append(receipts, receipt)
		}
	}
	return receipts, nil
}
