package redisstore

import (
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/store"
)

// reply is a script's reply, a list of numbers and a few texts that is read in order.
// Reading past its end gives zeros, and an error from end.
type reply struct {
	rest  []any
	short bool
}

func readReply(cmd *redis.Cmd) (reply, error) {
	values, err := cmd.Slice()
	return reply{rest: values}, err
}

func (r *reply) number() int64 {
	if len(r.rest) == 0 {
		r.short = true
		return 0
	}
	n, ok := r.rest[0].(int64)
	r.rest, r.short = r.rest[1:], r.short || !ok
	return n
}

// skip reads the next number only if it is n.
func (r *reply) skip(n int64) bool {
	if len(r.rest) == 0 || r.rest[0] != n {
		return false
	}
	r.rest = r.rest[1:]
	return true
}

// text reads a text, or the number that a script gives in place of none.
func (r *reply) text() (text string, ok bool) {
	if len(r.rest) > 0 {
		if text, ok = r.rest[0].(string); ok {
			r.rest = r.rest[1:]
			return text, true
		}
	}
	r.number()
	return "", false
}

func (r *reply) duration() time.Duration { return time.Duration(r.number()) * time.Millisecond }

func (r *reply) max() int64 {
	if limit := r.number(); limit >= 0 {
		return limit
	}
	return store.Unlimited
}

// end returns the call's own error, or else checks that the whole reply was read.
func (r *reply) end(callErr error) error {
	if callErr == nil && (r.short || len(r.rest) > 0) {
		return fmt.Errorf("a script's reply has the wrong length: too short %t, %d left over", r.short, len(r.rest))
	}
	return callErr
}

// state reads what lua/state.lua writes. The ticket says where a charge went, if
// there was one.
func (r *reply) state() (*store.State, store.Ticket) {
	state := &store.State{
		LastRecount: r.number(), Age: r.duration(), Serial: r.number(), Now: r.duration(), Due: r.duration(),
		Max: r.max(), Bound: r.number(), Settled: r.number(), Freed: r.number(), Overlap: r.number(),
		Doubled: r.number(), Count: r.number(), ResetsIn: r.duration(), RetryIn: r.duration(),
		Blocked: r.number(), BlockedFor: r.duration(),
		Period: store.Period{Start: r.number(), End: r.number()}, Peak: r.number(),
	}
	ticket := store.Ticket{Epoch: r.number(), At: r.duration()}
	state.Lingering, state.LingersFor, state.Outdated = r.number(), r.duration(), r.number() == 1
	state.Found, state.Server, state.Credit, state.Logged = r.number(), r.number(), r.number(), r.number() == 1
	return state, ticket
}

// brief reads what a kind's brief function writes.
func (r *reply) brief(rule *store.Rule) (usage store.Usage, charge store.Ticket) {
	switch {
	case !rule.Kind.Leased:
		usage = store.Usage{Max: r.max(), Used: r.number(), ResetsIn: r.duration()}
		charge = store.Ticket{Epoch: r.number(), At: r.duration()}
	case rule.Observed || !rule.Kind.Counted:
		usage = store.Usage{Max: r.max(), Used: r.number(), Reserved: r.number()}
	default:
		usage.Max = store.Unlimited
	}
	return usage, charge
}
