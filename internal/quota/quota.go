// Package quota is the protocol of the limiters. It decides when to recount, what
// to do while the store is down, and how a grant ends. It knows nothing of Redis
// or HTTP, and of the kinds of limit only what [store.Kind] says.
//
// The store keeps an upper bound for each counter, and grants while a request
// fits under it. The bound can be too high, after a delete or a crash, but never
// too low. So a refusal that a recount could change waits for one, and a grant
// whose reservation the store has lost is checked by one.
//
// Each type owns its state, and calls only those below it:
//
//	Queues      lets requests wait for room
//	Admitter    takes a request's amounts, and renews them
//	Settler     ends grants, and checks those that the store has lost
//	Reader      reads and refreshes counters
//	fallback    decides by the callbacks while the store is down
//	recounter   runs one recount of a counter for all who want it
//	callbacks   asks the user's database, a bounded number of questions at a time
//	outbox      retries the writes that the store has missed
package quota

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// The public package exports these, and documents them.
var (
	ErrUnavailable = errors.New("rediscaps: unavailable")
	ErrOverrun     = errors.New("rediscaps: the limit may have been overrun")
	ErrLeaseLost   = errors.New("rediscaps: the reservation is no longer held")
)

// Config is a limiter's settings, with their defaults filled in.
type Config struct {
	Store store.Store

	// LongestCall is the longest that a call of the store can take.
	LongestCall time.Duration

	Lease, RefreshEvery, RecheckAfter, Timeout, CallbackTimeout time.Duration

	MaxCallbacks int
	RequireStore bool // there is no fallback

	// IsAnswer reports whether a callback's error is one that trying again would
	// repeat, such as "no such tenant".
	IsAnswer func(error) bool

	// Observer is told of every event if Verbose is set, and otherwise of those with an error or drift.
	Observer func(context.Context, Event)
	Verbose  bool

	began time.Time
}

// quickRecount is how long a recount's lock covers the callbacks at first, so
// that a process that dies or loses Redis holds the others up only briefly.
// Halfway through, it is prolonged once. Steady renewals would turn a hung
// database into a flood of calls to Redis.
const quickRecount = time.Second

func (cfg *Config) firstLockLife() time.Duration {
	return min(quickRecount, cfg.CallbackTimeout) + cfg.Timeout
}

func (cfg *Config) longestLockLife() time.Duration { return cfg.CallbackTimeout + cfg.Timeout }

// Limiter is the whole protocol. It is safe for concurrent use, and has no
// goroutine while it is idle and the store is well.
type Limiter struct {
	*Admitter
	*Settler
	*Reader
	*Config
}

// New returns a limiter. It does no I/O.
func New(config Config) *Limiter {
	cfg := &config
	cfg.began = time.Now()
	writes := newOutbox(cfg)
	questions := newCallbacks(cfg)
	recounts := &recounter{cfg: cfg, callbacks: questions, outbox: writes}
	standIn := &fallback{cfg: cfg, callbacks: questions, outbox: writes}
	reader := &Reader{cfg: cfg, recounter: recounts, fallback: standIn, outbox: writes}
	settler := &Settler{cfg: cfg, reader: reader, fallback: standIn, outbox: writes}
	writes.check = func(ctx context.Context, start time.Time, t *Target, s *store.State) {
		if inDoubt(s) {
			_ = settler.check(detach(ctx), start, t)
		}
	}
	admitter := &Admitter{
		cfg: cfg, settler: settler, reader: reader, recounter: recounts, fallback: standIn, outbox: writes,
		abandon: writes.abandon,
	}
	return &Limiter{Admitter: admitter, Settler: settler, Reader: reader, Config: cfg}
}

// isOutage reports whether err, fresh from the store, says that it is down. A
// callback's error can say so too, but is an ErrUnavailable by then.
func isOutage(err error) bool {
	return errors.Is(err, store.ErrDown) && !errors.Is(err, ErrUnavailable)
}

// detach keeps ctx's values for work that must be done even if the caller leaves.
func detach(ctx context.Context) context.Context {
	if ctx.Done() == nil {
		return ctx
	}
	return context.WithoutCancel(ctx)
}
