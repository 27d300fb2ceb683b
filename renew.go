package rediscaps

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

// renew renews the leases of holds, and folds each of the later holds into the
// last on its counter. It returns the holds that remain.
func (l *limiter) renew(ctx context.Context, holds, later []hold) (_ []hold, err error) {
	holds = slices.Clone(holds) // Middleware may be reading the old ones.
	for i := len(holds) - 1; i >= 0; i-- {
		h := &holds[i]
		at := slices.IndexFunc(later, func(next hold) bool {
			return next.redisKey == h.redisKey && next.inRedis == h.inRedis && (next.local == nil) == (h.local == nil)
		})
		var next *hold
		if at >= 0 {
			next = &later[at]
		}
		failure := l.renewHold(ctx, h, next)
		if failure == nil && next != nil {
			h.amount += next.amount
			later = slices.Delete(later, at, at+1)
		}
		if !h.rule.Shadow {
			err = cmp.Or(err, failure)
		}
	}
	return append(holds, later...), err
}

func (l *limiter) renewHold(ctx context.Context, h, later *hold) error {
	held := true
	switch {
	case h.local != nil && later != nil:
		held = h.local.extend(l.cfg.Lease, later.local)
	case h.local != nil:
		held = h.local.extend(l.cfg.Lease, nil)
	case h.inRedis && h.rule.Window > 0 && later != nil:
		_, err := settle(ctx, l.link, []ending{{redisKey: h.redisKey, ticket: later.ticket, action: actForget}})
		return unavailable(ctx, err)
	case h.inRedis && h.rule.Window == 0:
		h.renewed = true // Even if the reply is lost.
		args := append([]any{appendRule(nil, h.rule)}, h.ticket.args()...)
		if later != nil {
			args = append(args, later.ticket.args()...)
		}
		reply, err := (&scriptCall{script: extendScript, keys: []string{h.redisKey}, args: args}).numbers(ctx, l.link, 1)
		if err != nil {
			return unavailable(ctx, err)
		}
		held = reply[0] == 1
	}
	if !held {
		return fmt.Errorf("%w: %v", ErrLeaseLost, h.key)
	}
	return nil
}
