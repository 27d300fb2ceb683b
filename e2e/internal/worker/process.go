// Package worker is a separate process that creates, deletes and caches through the library, and
// reports every call to its parent.
package worker

import (
	"context"
	"encoding/gob"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// Flag is the command-line flag on which the program must call Serve.
const Flag = "worker"

// Redis says how to reach a deployment.
type Redis struct {
	Addrs              []string
	MasterName         string
	Username, Password string
}

// Connect returns a client with go-redis's default settings.
func (r Redis) Connect() redis.UniversalClient {
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: r.Addrs, MasterName: r.MasterName, Username: r.Username, Password: r.Password})
}

// Habits are the ways in which a worker differs from a careful user of the library.
type Habits struct {
	Naive           bool          // no library: count, then insert; get, load, then set
	Sloppy          bool          // forgets and repeats Releases, and cancels creates that landed
	NeverReserves   bool          // so that with Prefetch every create can be drawn from a block
	NeverSpends     bool          // so that a killed worker leaves no charge that the history lacks
	GivesUp         bool          // some creates return a timeout, and their INSERT lands later
	CallbackTimeout time.Duration // 0 for the default
}

// Config is a worker's setup.
type Config struct {
	Habits
	Setup       history.Setup
	ID          history.Worker
	Redis       Redis
	Postgres    string
	FirstOrders Orders
	NoPrefetch  bool // whatever Setup says
	Replacement bool // of a killed worker, so Redis or the database may be down when it starts
}

// Step is a point in a worker's work.
type Step int

// The steps at which a worker can be killed.
const (
	BeforeInsert Step = iota + 1
	AfterInsert
	BeforeReport
	MidStream // a renewal has stored the report so far
	InRecount
)

// SlowCreate is how long the slow creates of Orders.Slow take.
const SlowCreate = history.Lease + history.Lease/4

// Orders say what a worker does from now on.
type Orders struct {
	AllTenants bool // create for all tenants, not only the busy ones
	NoDeletes  bool
	Slow       bool // let a few creates take longer than their lease
	DieAt      Step // by SIGKILL
	Counter    CounterFault
}

// CounterFault is how the Counter callback misbehaves, while MaxFunc works.
type CounterFault int

// The faults of Counter. The zero value is none.
const (
	CounterFails CounterFault = iota + 1
	CounterHangs              // until its deadline
)

// Report is one thing that happened; one field is set. The first, empty report says that the worker is ready.
type Report struct {
	Grant           *history.Create // as soon as it is granted, in case the worker dies before it ends
	Create          *history.Create
	Read            *history.Read
	Invalidation    *history.Invalidation
	CallbackFailure *history.CallbackFailure
	Stall           *history.Stall
	Notice          *history.Notice
	Recount         *history.Recount
}

// Process is the parent's handle on a worker.
type Process struct {
	*child.Process
	ID history.Worker

	input   io.Closer
	orders  *json.Encoder // not gob, which cannot encode a rediscaps.Limit
	drained chan struct{}
}

// Start starts a worker and waits until it is ready. It calls record with each report, in order.
func Start(ctx context.Context, cfg Config, record func(Report)) (*Process, error) {
	proc, input, output, err := rig.StartSelf(ctx, "-"+Flag)
	if err != nil {
		return nil, err
	}

	p := &Process{Process: proc, ID: cfg.ID, input: input, orders: json.NewEncoder(input), drained: make(chan struct{})}
	reports := gob.NewDecoder(output)
	if err := errors.Join(p.orders.Encode(cfg), reports.Decode(new(Report))); err != nil {
		proc.Kill()
		return nil, errors.Join(errors.New("a worker did not start"), err, output.Close())
	}
	go func() {
		defer close(p.drained)
		defer func() { _ = output.Close() }()
		for {
			var report Report
			if reports.Decode(&report) != nil {
				return
			}
			record(report)
		}
	}()
	return p, nil
}

// Order replaces the worker's orders. It fails if the worker has crashed.
func (p *Process) Order(orders Orders) error { return p.orders.Encode(orders) }

// Stop lets the worker finish its calls, and returns once all its reports are recorded.
func (p *Process) Stop() error {
	_ = p.input.Close() // it is closed already if the worker was killed
	select {
	case <-p.drained:
		return nil
	case <-time.After(30 * time.Second):
		p.Kill()
		<-p.drained
		return errors.New("a worker's calls did not return")
	}
}
