package rediscaps

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// readOp asks lua/read.lua for the state of counters that share a hash tag.
type readOp struct {
	targets   []target
	snapshots []snapshot
}

var readCommand = &link.Command[readOp]{
	Script: func(*readOp) *link.Script { return readScript },
	Weight: func(op *readOp) int { return len(op.targets) },
	Write: func(args *link.Args, ops []*readOp) {
		var rules ruleTable
		input := []byte{'['}
		for _, op := range ops {
			for i := range op.targets {
				args.Key(op.targets[i].redisKey)
				input = appendNumber(input, rules.number(op.targets[i].rule))
			}
		}
		args.Add(rules.json(), closeArray(input))
	},
	Read: func(cmd *redis.Cmd, ops []*readOp) error {
		reply, err := readNumbers(cmd)
		if err != nil {
			return err
		}
		for _, op := range ops {
			op.snapshots = make([]snapshot, len(op.targets))
			for i := range op.snapshots {
				op.snapshots[i] = reply.snapshot()
			}
		}
		return reply.end()
	},
}

func (l *limiter) snapshots(ctx context.Context, targets []target) ([]snapshot, error) {
	op := &readOp{targets: targets}
	if err := link.Do(ctx, l.link, readCommand, targets[0].redisKey, op); err != nil {
		return nil, err
	}
	return op.snapshots, nil
}

// read returns the counters' state in Redis, after any recounts that the query
// needs. It leaves out shadows that could not be counted.
func (l *limiter) read(ctx context.Context, targets []target, how query) ([]reading, error) {
	return eachSlot(targets, func(targets []target) ([]reading, error) { return l.readSlot(ctx, targets, how) })
}

// readOrAsk is read, with the callbacks answering while Redis is down.
func (l *limiter) readOrAsk(ctx context.Context, op Op, targets []target, how query) ([]reading, error) {
	return eachSlot(targets, func(targets []target) ([]reading, error) {
		start := l.observer.start()
		readings, err := l.readSlot(ctx, targets, how)
		if !isOutage(err) {
			return readings, optionalError(targets, err)
		}
		tallies, err := l.tallyInstead(ctx, start, op, targets, how.mustCount, err)
		if err != nil {
			return nil, err
		}
		defer l.fallback.leave(tallies)
		return l.fallback.readings(tallies), nil
	})
}

// optionalError drops an error that concerns only shadows.
func optionalError(targets []target, err error) error {
	if anyEnforced(targets) {
		return err
	}
	return nil
}

func anyEnforced(targets []target) bool {
	return slices.ContainsFunc(targets, func(t target) bool { return !t.rule.Shadow })
}

func eachSlot(targets []target, read func([]target) ([]reading, error)) ([]reading, error) {
	var all []reading
	own, global := bySlot(targets, (*target).global)
	for _, targets := range [][]target{own, global} {
		if len(targets) == 0 {
			continue
		}
		readings, err := read(targets)
		if err != nil {
			return nil, err
		}
		all = append(all, readings...)
	}
	return all, nil
}

func (l *limiter) readSlot(ctx context.Context, targets []target, how query) ([]reading, error) {
	if err := l.backlog.flush(ctx, targets); err != nil {
		return nil, err
	}
	inquiries := newInquiries(targets)
	for range maxRounds {
		snapshots, err := l.snapshots(ctx, targets)
		if err != nil {
			return nil, err
		}
		for i := range inquiries {
			inquiries[i].see(snapshots[i])
		}
		again, err := l.recountAsNeeded(ctx, inquiries, how)
		if err != nil {
			return nil, err
		}
		if again {
			continue
		}
		var readings []reading
		for i := range inquiries {
			if q := &inquiries[i]; !q.waived && !q.cold() {
				readings = append(readings, q.seen.reading(q.target))
			}
		}
		return readings, nil
	}
	return nil, unsettled(inquiries)
}

// look reads those of req's counters whose rules are wanted, in their order.
func (l *limiter) look(ctx context.Context, req Request, which selection, how query, wanted func(*rule) bool) ([]reading, error) {
	start := l.observer.start()
	targets, err := l.targets(ctx, OpRead, req, which)
	if err != nil {
		return nil, l.fail(ctx, start, OpRead, req, nil, err)
	}
	targets = slices.DeleteFunc(targets, func(t target) bool { return !wanted(t.rule) })
	readings, err := l.readOrAsk(ctx, OpRead, targets, how)
	if err != nil {
		return nil, l.fail(ctx, start, OpRead, req, targets, err)
	}
	position := func(r reading) int {
		return slices.IndexFunc(targets, func(t target) bool { return t.rule == r.target.rule })
	}
	slices.SortFunc(readings, func(a, b reading) int { return position(a) - position(b) })
	return readings, nil
}
