package redisstore

import (
	"context"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// sweepFirst is lua/begin.lua's status when some reservations may have expired.
const sweepFirst = store.Busy + 1

// Lock implements [store.Store].
func (s *Store) Lock(ctx context.Context, c store.Counter, a store.LockAttempt) (store.Lock, error) {
	for swept := false; ; swept = true {
		reply, err := s.call(ctx, s.scripts.begin, c, a.Abandon, fmt.Sprintf(
			`{"owner":"%016x","seen":%d,"must_count":%t,"swept":%t,"overrule":%d,"lifetime":%d}`,
			a.Owner, a.Seen, a.MustCount, swept, a.Overrule, a.Lifetime.Milliseconds()))
		lock := store.Lock{
			Status: store.LockStatus(reply.number()), Serial: reply.number(), Left: reply.duration(),
			Now: reply.number(), Period: store.Period{Start: reply.number(), End: reply.number()}, Blind: reply.number() == 1,
		}
		lock.Credits = readCreditLog(&reply)
		if err = reply.end(err); err != nil || lock.Status != sweepFirst {
			return lock, err
		}
		if err := s.sweep(ctx, c, !a.Hurried); err != nil {
			return lock, err
		}
	}
}

// readCreditLog reads the usage, the ledger and the field log, which lua/credits.lua describes.
func readCreditLog(reply *reply) (log store.CreditLog) {
	log.Used = reply.number()
	log.Ledger, _ = reply.text()
	text, _ := reply.text()
	entries := strings.Split(strings.TrimSuffix(text, "|"), ";")
	_, err := fmt.Sscan(entries[0], &log.UsedThen)
	log.Started = err == nil
	for _, entry := range entries[1:] {
		var change store.Charge
		if _, err := fmt.Sscan(entry, &change.At, &change.Amount); err == nil {
			log.Changes = append(log.Changes, change)
		}
	}
	return log
}

// Finish implements [store.Store].
func (s *Store) Finish(ctx context.Context, c store.Counter, serial int64, found store.Findings) (store.Stored, error) {
	findings := fmt.Sprintf(`{"serial":%d,"outcome":%q,"lifetime":%d,"max":%d,"start":%d,"ends":%d,"next_ends":%d,"from":%d,"nonce":%d`,
		serial, found.Outcome, found.Lifetime.Milliseconds(), maxToScript(found.Max),
		found.Period.Start, found.Period.End, found.NextEnd, found.From, newNonce())
	if found.Count != store.NoCount {
		findings += fmt.Sprintf(`,"count":%d`, found.Count)
	}
	var ledger string
	if terms := found.Credits; terms != nil {
		findings += fmt.Sprintf(`,"credit":%d,"boundaries":%q,"trusted":%d,"keep":%d`,
			terms.Credit, strings.Trim(fmt.Sprint(terms.Boundaries), "[]"), terms.Until, terms.Keep.Milliseconds())
		ledger = terms.Ledger
	}
	reply, err := s.call(ctx, s.scripts.finish, c, nil, ledger, findings+"}")
	stored := store.Stored{OK: reply.number() == 1, Drift: reply.number()}
	state, _ := reply.state()
	stored.State = *state
	return stored, reply.end(err)
}

// sweep takes one script call for each page of the counter's fields, or stops after the first.
func (s *Store) sweep(ctx context.Context, c store.Counter, all bool) error {
	cursor, earliest := int64(0), store.MaxAmount
	for {
		reply, err := s.call(ctx, s.scripts.sweep, c, nil, cursor, earliest)
		cursor, earliest = reply.number(), reply.number()
		if err := reply.end(err); err != nil || cursor == 0 || !all {
			return err
		}
	}
}

// recountCall is one run of a script that is not merged with others. It carries on
// earlier work, so it is queued even when the link's queue is full.
type recountCall struct {
	script  *link.Script
	counter store.Counter
	args    []any
	abandon func()
	reply   reply
}

var recountCommand = &link.Command[recountCall]{
	Essential: true,
	Script:    func(call *recountCall) *link.Script { return call.script },
	Write: func(args *link.Args, calls []*recountCall) {
		args.Key(calls[0].counter.Key())
		args.Add(appendRule(nil, calls[0].counter.Rule))
		args.Add(calls[0].args...)
	},
	Read: func(cmd *redis.Cmd, calls []*recountCall) (err error) {
		calls[0].reply, err = readReply(cmd)
		return err
	},
	Orphan: func(call *recountCall) {
		if call.abandon != nil {
			call.abandon()
		}
	},
}

// call runs a script that takes a counter and its rule. abandon, if set, is called if
// it may have run unseen by the caller. The reply is empty after an error.
func (s *Store) call(ctx context.Context, script *link.Script, c store.Counter, abandon func(), args ...any) (reply, error) {
	call := &recountCall{script: script, counter: c, args: args, abandon: abandon}
	if err := link.Do(ctx, s.link, recountCommand, c.Key(), call); err != nil {
		return reply{}, classify(err)
	}
	return call.reply, nil
}
