package rig

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/link"
)

// Patience is how long a test waits for what must happen. It is also the stores'
// Timeout in tests that are not about timeouts, so that a busy machine is no outage.
const Patience = 20 * time.Second

// Wire is a client whose traffic a test can watch, hold up, break and repeat.
// A step is a script's name, such as "reserve", or a command's, such as "mget".
type Wire struct {
	Client redis.UniversalClient
	Server *Server

	Mu    sync.Mutex
	down  bool
	Trips [][]string       // the steps of each round trip
	Sent  map[string][]any // the last command of each step
	traps []*trap
}

// trap acts on the next round trip that has its step, in place of send.
type trap struct {
	step string
	act  func(send func() error) error
}

// ReplyError is an error as a server would send it.
type ReplyError string

func (e ReplyError) Error() string { return string(e) }
func (ReplyError) RedisError()     {}

const ErrSwitchedOff = ReplyError("MASTERDOWN the test has switched Redis off")

// Connect returns a new client, such as another process would have.
func (s *Server) Connect() *Wire {
	w := &Wire{Client: s.Dial(), Server: s, Sent: make(map[string][]any)}
	w.Client.AddHook(w)
	return w
}

// SetDown fails every command at once, for this client alone.
func (w *Wire) SetDown(down bool) {
	w.Mu.Lock()
	defer w.Mu.Unlock()
	w.down = down
}

// During returns the steps of each round trip that f causes. Scripts should be
// warm, since a NOSCRIPT costs one more.
func (w *Wire) During(f func()) [][]string {
	w.Mu.Lock()
	from := len(w.Trips)
	w.Mu.Unlock()
	f()
	w.Mu.Lock()
	defer w.Mu.Unlock()
	return slices.Clone(w.Trips[from:])
}

// Once has act handle the next round trip with the given step.
func (w *Wire) Once(step string, act func(send func() error) error) {
	w.Mu.Lock()
	defer w.Mu.Unlock()
	w.traps = append(w.traps, &trap{step: step, act: act})
}

// Disarm removes the traps that have not sprung.
func (w *Wire) Disarm() {
	w.Mu.Lock()
	defer w.Mu.Unlock()
	w.traps = nil
}

func (w *Wire) HasSent(step string) bool {
	w.Mu.Lock()
	defer w.Mu.Unlock()
	return w.Sent[step] != nil
}

// HoldBefore stops the next such step on its way to Redis, and HoldAfter on its
// way back.
func (w *Wire) HoldBefore(step string) *Gate {
	g := NewGate(w.Server.T)
	w.Once(step, func(send func() error) error {
		g.Pass()
		return send()
	})
	return g
}

func (w *Wire) HoldAfter(step string) *Gate {
	g := NewGate(w.Server.T)
	w.Once(step, func(send func() error) error {
		defer g.Pass()
		return send()
	})
	return g
}

// Last returns a function that sends the latest such step again, whenever the
// test likes, as a network that delays and repeats would.
func (w *Wire) Last(step string) (again func()) {
	w.Mu.Lock()
	defer w.Mu.Unlock()
	args := w.Sent[step]
	require.NotNil(w.Server.T, args, "no %s has been sent", step)
	return func() { require.NoError(w.Server.T, w.Server.Admin.Do(context.Background(), args...).Err()) }
}

// Two scripts do several jobs, and the step is then named for the first action or outcome.
var (
	firstAction = regexp.MustCompile(`"(?:action|outcome)":"(\w+)"`)
	actionSteps = map[string]string{
		"renew": "extend", "release": "release", "give_back": "give_back", "expire": "invalidate", "expire_others": "invalidate",
		"reset": "invalidate", "slow": "prolong", "max_known": "setmax",
	}
)

func stepOf(cmd redis.Cmder) string {
	switch name, args := cmd.Name(), cmd.Args(); name {
	case "evalsha", "eval":
		sha := fmt.Sprint(args[1])
		if name == "eval" {
			sha = link.NewScript(sha).SHA()
		}
		step := scripts()[sha].name
		if step != "apply" && step != "finish" {
			return step
		}
		if action := firstAction.FindStringSubmatch(fmt.Sprintf("%s", args[len(args)-1])); action != nil {
			return cmp.Or(actionSteps[action[1]], step)
		}
		return step
	case "hello", "client", "command", "cluster":
		return "" // go-redis's own
	default:
		return name
	}
}

func (w *Wire) carry(cmds []redis.Cmder, send func() error) error {
	var steps []string
	w.Mu.Lock()
	for _, cmd := range cmds {
		if step := stepOf(cmd); step != "" {
			steps = append(steps, step)
			w.Sent[step] = cmd.Args()
		}
	}
	if len(steps) == 0 {
		w.Mu.Unlock()
		return send()
	}
	if steps[0] != "identify" { // A cache's timer sends that, and no call waits for it.
		w.Trips = append(w.Trips, steps)
	}
	down := w.down
	var sprung *trap
	if i := slices.IndexFunc(w.traps, func(t *trap) bool { return slices.Contains(steps, t.step) }); i >= 0 && !down {
		sprung = w.traps[i]
		w.traps = slices.Delete(w.traps, i, i+1)
	}
	w.Mu.Unlock()

	switch {
	case down:
		return ErrSwitchedOff
	case sprung != nil:
		return sprung.act(send)
	}
	return send()
}

func (w *Wire) DialHook(next redis.DialHook) redis.DialHook { return next }

func (w *Wire) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return w.carry([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (w *Wire) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return w.carry(cmds, func() error { return next(ctx, cmds) })
	}
}

// Gate stops goroutines at a chosen point until the test lets them go on.
type Gate struct {
	t       testing.TB
	Reached chan struct{}
	opened  chan struct{}
	arrive  func()
	Open    func()
}

func NewGate(t testing.TB) *Gate {
	g := &Gate{t: t, Reached: make(chan struct{}), opened: make(chan struct{})}
	g.arrive = sync.OnceFunc(func() { close(g.Reached) })
	g.Open = sync.OnceFunc(func() { close(g.opened) })
	t.Cleanup(g.Open)
	return g
}

// Pass blocks until the gate is open.
func (g *Gate) Pass() {
	g.arrive()
	<-g.opened
}

// Await blocks until something has come to the gate.
func (g *Gate) Await() {
	g.t.Helper()
	Receive(g.t, g.Reached)
}

func Receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Patience):
		require.FailNow(t, "what the test waited for never happened")
	}
	return value
}

// Background runs f, and returns a function that waits for its error.
func Background(t testing.TB, f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error {
		t.Helper()
		return Receive(t, done)
	}
}

// Together runs f(0) to f(n-1) at once, and returns their errors.
func Together(n int, f func(i int) error) []error {
	errs := make([]error, n)
	start := make(chan struct{})
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() {
			<-start
			errs[i] = f(i)
		})
	}
	close(start)
	all.Wait()
	return errs
}

// Eventually waits for work that the library does in the background.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	require.Eventually(t, holds, Patience, time.Millisecond, what)
}

// Events records what an observer is told.
type Events struct {
	Mu  sync.Mutex
	All []rediscaps.Event
}

func (e *Events) Observe(_ context.Context, event rediscaps.Event) {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	e.All = append(e.All, event)
}

func (e *Events) Of(op rediscaps.Op, outcome rediscaps.Outcome) []rediscaps.Event {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.All), func(event rediscaps.Event) bool {
		return event.Op != op || event.Outcome != outcome
	})
}
