// Package once checks that a charge with an ID counts once. Clients retry their calls on several
// processes until they are answered, and keep their own sums, which the budgets must equal in the end.
package once

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/rpc"
	"os"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
)

// Flag is the command-line flag on whose value the program must call Serve.
const Flag = "service"

// Lease is that of a Do, and of some jobs.
const Lease = time.Second

const (
	tenants  = history.Tenant(6)
	ownLimit = "own"
	sumLimit = "all"
)

// Config says where a round's servers are.
type Config struct {
	Addrs      []string
	MasterName string
	Postgres   string    // of the usage table; "" for no SpentFunc
	Anchor     time.Time // of the budgets, so that no period ends during a round
}

// Service is one process of a paid API, and of its workers.
type Service struct {
	limits *rediscaps.CountLimiter
	client redis.UniversalClient
	table  *truth.DB // nil if there is none
	losses *lossyNetwork
}

func openService(ctx context.Context, cfg Config) (_ *Service, err error) {
	s := &Service{losses: new(lossyNetwork)}
	s.client = redis.NewUniversalClient(&redis.UniversalOptions{Addrs: cfg.Addrs, MasterName: cfg.MasterName, Dialer: s.losses.dial})
	limiter := rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "once", Name: ownLimit, Max: history.Roomy, Period: rediscaps.Month, Unit: history.Tokens},
			{Namespace: "once", Name: sumLimit, Max: history.Roomy, Period: rediscaps.Month, Unit: history.Tokens, Global: true},
		},
		AnchorFunc: func(context.Context, rediscaps.Key) (time.Time, error) { return cfg.Anchor, nil },
		Lease:      Lease, Timeout: history.Timeout, CallbackTimeout: Lease, RefreshEvery: Lease,
		Observer: func(context.Context, rediscaps.Event) {},
	}
	if cfg.Postgres != "" {
		table, err := truth.Open(ctx, cfg.Postgres)
		if err != nil {
			return nil, err
		}
		s.table, limiter.SpentFunc = &table, s.spent
	}
	s.limits, err = rediscaps.NewCountLimiter(s.client, limiter)
	return s, err
}

func (s *Service) close() {
	_ = s.client.Close()
	if s.table != nil {
		s.table.Close()
	}
}

func (s *Service) spent(ctx context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
	if key.Tenant == "" {
		return s.table.Spent(ctx, history.All, start, end)
	}
	tenant, err := history.ParseTenant(key.Tenant)
	if err != nil {
		return 0, err
	}
	return s.table.Spent(ctx, tenant, start, end)
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

// Serve answers calls on its standard input, until that is closed.
func Serve(ctx context.Context, config string) error {
	var cfg Config
	if err := json.Unmarshal([]byte(config), &cfg); err != nil {
		return err
	}
	s, err := openService(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.close()
	server := rpc.NewServer()
	if err := server.Register(s); err != nil {
		return err
	}
	server.ServeConn(pipes{os.Stdin, os.Stdout})
	return nil
}

// Method is what a call asks of the limiter.
type Method string

const (
	methodSpend   Method = "Spend"
	methodDo      Method = "Do"
	methodRecord  Method = "Record"
	methodReserve Method = "Reserve"
	methodResume  Method = "Resume"
	methodRefund  Method = "Refund"
	methodDrain   Method = "Drain"
)

// Call is one try of a charge.
type Call struct {
	Method         Method
	Tenant         history.Tenant
	ID             int64
	Estimate, Used int64
	Lease          time.Duration // of a job
	At             time.Time     // of recorded usage
	LoseReplies    bool          // from Redis, from now on
}

// Outcome is what a client is told.
type Outcome string

const (
	done        Outcome = "done"
	duplicate   Outcome = "duplicate"
	running     Outcome = "running"
	notFound    Outcome = "not found"
	workFailed  Outcome = "failed"
	unavailable Outcome = "unavailable"
	cutOff      Outcome = "cut off" // the process died
)

// Answer is the reply to a Call.
type Answer struct {
	Outcome     Outcome
	LostReplies int64 // since the process's last answer
}

var errWorkFailed = errors.New("the work failed")

// Handle returns an error only if the limiter has given one that it should not.
func (s *Service) Handle(c Call, answer *Answer) error {
	ctx := context.Background()
	s.losses.on.Store(c.LoseReplies)
	err := s.try(ctx, c)
	answer.LostReplies = s.losses.lost.Swap(0)
	switch found, isDuplicate := errors.AsType[*rediscaps.DuplicateError](err); {
	case err == nil:
		answer.Outcome = done
	case isDuplicate && found.Running:
		answer.Outcome = running
	case isDuplicate:
		answer.Outcome = duplicate
	case errors.Is(err, rediscaps.ErrUnavailable):
		answer.Outcome = unavailable
	case errors.Is(err, errWorkFailed), errors.Is(err, rediscaps.ErrLeaseLost):
		answer.Outcome = workFailed
	case errors.Is(err, rediscaps.ErrNotFound) && c.Method == methodResume:
		answer.Outcome = notFound
	default:
		return err
	}
	return nil
}

func (s *Service) try(ctx context.Context, c Call) error {
	req := rediscaps.For(c.Tenant.Name()).ID(strconv.FormatInt(c.ID, 10))
	switch c.Method {
	case methodSpend:
		return s.spend(ctx, c, req.NFor(history.Tokens, c.Used))
	case methodRecord:
		if _, err := s.bill(ctx, c); err != nil {
			return err
		}
		return s.limits.Record(ctx, req.NFor(history.Tokens, c.Used).At(c.At))
	case methodRefund:
		return s.limits.Refund(ctx, req)
	case methodReserve:
		_, err := s.limits.Reserve(ctx, req.NFor(history.Tokens, c.Estimate).Lease(c.Lease))
		return err
	case methodDo:
		if err := s.limits.Do(ctx, req.NFor(history.Tokens, c.Estimate), func(ctx context.Context) error {
			return s.work(ctx, c, func(n int64) error { return s.limits.Use(ctx, history.Tokens, n) })
		}); err != nil {
			return err
		}
	case methodResume:
		if err := s.runJob(ctx, c, req); err != nil {
			return err
		}
	case methodDrain:
	}
	return s.limits.Drain(ctx) // A commit that Redis has missed would die with this process.
}

func (s *Service) runJob(ctx context.Context, c Call, req rediscaps.Request) error {
	held, err := s.limits.Resume(ctx, req)
	if err != nil {
		return err
	}
	if err := s.work(ctx, c, func(n int64) error { return held.Use(ctx, history.Tokens, n) }); err != nil {
		return errors.Join(err, held.Cancel(ctx))
	}
	if err := held.Commit(ctx); !errors.Is(err, rediscaps.ErrOverrun) {
		return err
	}
	return nil
}

// work uses its tokens last, so that a try which fails or is killed costs nothing.
func (s *Service) work(ctx context.Context, c Call, use func(int64) error) error {
	if time.Sleep(rand.N(40 * time.Millisecond)); rand.N(8) == 0 {
		return errWorkFailed
	}
	switch first, err := s.bill(ctx, c); {
	case err != nil:
		return err
	case !first: // An earlier try has written the row, and a recount may have charged it.
		return use(0)
	}
	return use(c.Used)
}

// spend asks the usage table first, since Redis may have lost the ID.
func (s *Service) spend(ctx context.Context, c Call, req rediscaps.Request) error {
	if s.table != nil {
		if billed, err := s.table.Billed(context.WithoutCancel(ctx), c.ID); billed || err != nil {
			return err
		}
	}
	err := s.limits.Spend(ctx, req)
	if found, ok := errors.AsType[*rediscaps.DuplicateError](err); err == nil || ok && !found.Running {
		if _, err := s.bill(ctx, c); err != nil {
			return err
		}
	}
	return err
}

// bill writes the call's row, if there is a table. It reports whether no earlier try has.
func (s *Service) bill(ctx context.Context, c Call) (first bool, _ error) {
	if s.table == nil {
		return true, nil
	}
	return s.table.Bill(context.WithoutCancel(ctx), c.Tenant, c.ID, c.Used)
}
