package rediscaps

// A counter's token lets one process at a time recount it.

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// The replies of lua/begin.lua.
const (
	beginStarted = iota + 1
	beginNotNeeded
	beginBusy
	beginSweepFirst
)

var (
	errTokenBusy = errors.New("other processes' recounts keep failing")
	errNoInfo    = errors.New("rediscaps: scripts cannot read INFO replication, so a restart or failover " +
		"that loses writes is not detected, and a cap can be passed until its next recount")
)

// takeToken returns the serial of the recount that it has begun, or 0 if one
// has finished elsewhere since the basis that the caller saw.
func (l *limiter) takeToken(ctx context.Context, t *target, seen int64, mustCount bool) (int64, error) {
	longest := l.cfg.longestTokenLife()
	giveUp := time.Now().Add(2 * longest)
	owner := newToken()
	var (
		poll             flight.Poller
		swept            bool
		holder, overrule int64
		holderLeft       int64
		holderEnds       time.Time
	)
	for {
		attempt := fmt.Sprintf(`{"owner":%q,"seen":%d,"must_count":%t,"swept":%t,"overrule":%d,"lifetime":%d}`,
			owner, seen, mustCount, swept, overrule, l.cfg.firstTokenLife().Milliseconds())
		call := &scriptCall{
			script: beginScript, keys: []string{t.redisKey}, args: []any{appendRule(nil, t.rule), attempt},
			orphan: func() { l.backlog.owe(t.redisKey, debt{stale: true}) },
		}
		reply, err := call.numbers(ctx, l.link, 4)
		if err != nil {
			return 0, err
		}
		if reply[3] == 1 && l.noticed.CompareAndSwap(false, true) {
			e := l.requestEvent(OpNotice, Request{}, nil)
			e.Err = errNoInfo
			l.observer.emit(ctx, l.observer.start(), e)
		}
		switch code, serial := reply[0], reply[1]; code {
		case beginStarted:
			return serial, nil
		case beginNotNeeded:
			return 0, nil
		case beginSweepFirst:
			swept, err = true, l.sweep(ctx, t)
		case beginBusy:
			// The counter's clock can stand still, as it does in miniredis, so a
			// holder's time is also up when it is on ours.
			left := reply[2]
			if prolonged := left > holderLeft; prolonged || serial != holder {
				holderEnds = time.Now().Add(min(milliseconds(left), longest))
			} else if time.Now().After(holderEnds) {
				overrule = holder
			}
			holder, holderLeft = serial, left
			err = poll.Wait(ctx)
		}
		if err == nil && time.Now().After(giveUp) {
			err = errTokenBusy
		}
		if err != nil {
			return 0, err
		}
	}
}

// prolongIfSlow gives the token its longest life, unless stop comes soon.
func (l *limiter) prolongIfSlow(ctx context.Context, t *target, serial int64) (stop func()) {
	var stopped atomic.Bool
	timer := time.AfterFunc(quickRecount/2, func() {
		longest := l.cfg.longestTokenLife()
		for !stopped.Load() {
			call := &scriptCall{script: prolongScript, keys: []string{t.redisKey}, args: []any{appendRule(nil, t.rule), serial, longest.Milliseconds()}}
			if _, err := call.numbers(ctx, l.link, 0); err == nil {
				return
			}
			time.Sleep(quickRecount / 5)
		}
	})
	return func() {
		stopped.Store(true)
		timer.Stop()
	}
}

// sweep drops the counter's expired reservations.
func (l *limiter) sweep(ctx context.Context, t *target) error {
	cursor, earliest := int64(0), MaxAmount
	for {
		call := &scriptCall{script: sweepScript, keys: []string{t.redisKey}, args: []any{appendRule(nil, t.rule), cursor, earliest}}
		reply, err := call.numbers(ctx, l.link, 2)
		if err != nil {
			return err
		}
		if cursor, earliest = reply[0], reply[1]; cursor == 0 {
			return nil
		}
	}
}
