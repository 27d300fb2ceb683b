package redisstore

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// onCounter returns a call of a script that takes a counter and its rule.
func onCounter(script *link.Script, c store.Counter, args ...any) *scriptCall {
	return &scriptCall{script: script, keys: []string{c.Key}, args: append([]any{appendRule(nil, c.Rule)}, args...)}
}

// BeginRecount implements [store.Store].
func (s *Store) BeginRecount(ctx context.Context, c store.Counter, a store.LockAttempt) (store.Lock, error) {
	call := onCounter(s.scripts.begin, c, fmt.Sprintf(
		`{"owner":"%016x","seen":%d,"must_count":%t,"swept":%t,"overrule":%d,"lifetime":%d}`,
		a.Owner, a.Seen, a.MustCount, a.Swept, a.Overrule, a.Lifetime.Milliseconds()))
	call.abandon = a.Abandon
	reply, err := s.call(ctx, call)
	lock := store.Lock{
		Status: store.LockStatus(reply.number()), Serial: reply.number(), Left: reply.duration(),
		Now: reply.number(), Period: store.Period{Start: reply.number(), End: reply.number()}, Blind: reply.number() == 1,
	}
	return lock, reply.end(err)
}

// ProlongRecount implements [store.Store].
func (s *Store) ProlongRecount(ctx context.Context, c store.Counter, serial int64, lifetime time.Duration) error {
	_, err := s.call(ctx, onCounter(s.scripts.prolong, c, serial, lifetime.Milliseconds()))
	return err
}

// SetMax implements [store.Store].
func (s *Store) SetMax(ctx context.Context, c store.Counter, serial, limit int64) error {
	_, err := s.call(ctx, onCounter(s.scripts.setMax, c, serial, maxToScript(limit)))
	return err
}

// FinishRecount implements [store.Store].
func (s *Store) FinishRecount(ctx context.Context, c store.Counter, serial int64, found store.Findings) (store.Stored, error) {
	findings := fmt.Sprintf(`{"serial":%d,"outcome":%q,"max":%d,"start":%d,"ends":%d,"next_ends":%d,"from":%d,"nonce":%d`,
		serial, found.Outcome, maxToScript(found.Max), found.Period.Start, found.Period.End, found.NextEnd, found.From, newNonce())
	if found.Count != store.NoCount {
		findings += fmt.Sprintf(`,"count":%d`, found.Count)
	}
	reply, err := s.call(ctx, onCounter(s.scripts.finish, c, findings+"}"))
	stored := store.Stored{OK: reply.number() == 1, Drift: reply.number()}
	state, _ := reply.state()
	stored.State = *state
	return stored, reply.end(err)
}

// Sweep implements [store.Store], with one script call for each page of fields.
func (s *Store) Sweep(ctx context.Context, c store.Counter, all bool) error {
	cursor, earliest := int64(0), store.MaxAmount
	for {
		reply, err := s.call(ctx, onCounter(s.scripts.sweep, c, cursor, earliest))
		cursor, earliest = reply.number(), reply.number()
		if err := reply.end(err); err != nil || cursor == 0 || !all {
			return err
		}
	}
}
