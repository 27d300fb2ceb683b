package rediscaps_test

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

// patience is how long a test waits for what must happen. It is also the stores'
// Timeout in tests that are not about timeouts, so that a busy machine is no outage.
const patience = 20 * time.Second

// wire is a client whose traffic a test can watch, hold up, break and repeat.
// A step is a script's name, such as "reserve", or a command's, such as "mget".
type wire struct {
	client redis.UniversalClient
	server *server

	mu    sync.Mutex
	down  bool
	trips [][]string       // the steps of each round trip
	sent  map[string][]any // the last command of each step
	traps []*trap
}

// trap acts on the next round trip that has its step, in place of send.
type trap struct {
	step string
	act  func(send func() error) error
}

// replyError is an error as a server would send it.
type replyError string

func (e replyError) Error() string { return string(e) }
func (replyError) RedisError()     {}

const errSwitchedOff = replyError("MASTERDOWN the test has switched Redis off")

// connect returns a new client, such as another process would have.
func (s *server) connect() *wire {
	w := &wire{client: s.dial(), server: s, sent: make(map[string][]any)}
	w.client.AddHook(w)
	return w
}

// setDown fails every command at once, for this client alone.
func (w *wire) setDown(down bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.down = down
}

// during returns the steps of each round trip that f causes. Scripts should be
// warm, since a NOSCRIPT costs one more.
func (w *wire) during(f func()) [][]string {
	w.mu.Lock()
	from := len(w.trips)
	w.mu.Unlock()
	f()
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.trips[from:])
}

// once has act handle the next round trip with the given step.
func (w *wire) once(step string, act func(send func() error) error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.traps = append(w.traps, &trap{step: step, act: act})
}

// disarm removes the traps that have not sprung.
func (w *wire) disarm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.traps = nil
}

func (w *wire) hasSent(step string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.sent[step] != nil
}

// holdBefore stops the next such step on its way to Redis, and holdAfter on its
// way back.
func (w *wire) holdBefore(step string) *gate {
	g := newGate(w.server.t)
	w.once(step, func(send func() error) error {
		g.pass()
		return send()
	})
	return g
}

func (w *wire) holdAfter(step string) *gate {
	g := newGate(w.server.t)
	w.once(step, func(send func() error) error {
		defer g.pass()
		return send()
	})
	return g
}

// last returns a function that sends the latest such step again, whenever the
// test likes, as a network that delays and repeats would.
func (w *wire) last(step string) (again func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	args := w.sent[step]
	require.NotNil(w.server.t, args, "no %s has been sent", step)
	return func() { require.NoError(w.server.t, w.server.admin.Do(context.Background(), args...).Err()) }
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
		step := rediscaps.ScriptNames[sha]
		if action := firstAction.FindStringSubmatch(fmt.Sprintf("%s", args[len(args)-1])); action != nil && (step == "apply" || step == "finish") {
			return cmp.Or(actionSteps[action[1]], step)
		}
		return step
	case "hello", "client", "command", "cluster":
		return "" // go-redis's own
	default:
		return name
	}
}

func (w *wire) carry(cmds []redis.Cmder, send func() error) error {
	var steps []string
	w.mu.Lock()
	for _, cmd := range cmds {
		if step := stepOf(cmd); step != "" {
			steps = append(steps, step)
			w.sent[step] = cmd.Args()
		}
	}
	if len(steps) == 0 {
		w.mu.Unlock()
		return send()
	}
	w.trips = append(w.trips, steps)
	down := w.down
	var sprung *trap
	if i := slices.IndexFunc(w.traps, func(t *trap) bool { return slices.Contains(steps, t.step) }); i >= 0 && !down {
		sprung = w.traps[i]
		w.traps = slices.Delete(w.traps, i, i+1)
	}
	w.mu.Unlock()

	switch {
	case down:
		return errSwitchedOff
	case sprung != nil:
		return sprung.act(send)
	}
	return send()
}

func (w *wire) DialHook(next redis.DialHook) redis.DialHook { return next }

func (w *wire) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return w.carry([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (w *wire) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return w.carry(cmds, func() error { return next(ctx, cmds) })
	}
}

// gate stops goroutines at a chosen point until the test lets them go on.
type gate struct {
	t       testing.TB
	reached chan struct{}
	opened  chan struct{}
	arrive  func()
	open    func()
}

func newGate(t testing.TB) *gate {
	g := &gate{t: t, reached: make(chan struct{}), opened: make(chan struct{})}
	g.arrive = sync.OnceFunc(func() { close(g.reached) })
	g.open = sync.OnceFunc(func() { close(g.opened) })
	t.Cleanup(g.open)
	return g
}

// pass blocks until the gate is open.
func (g *gate) pass() {
	g.arrive()
	<-g.opened
}

// await blocks until something has come to the gate.
func (g *gate) await() {
	g.t.Helper()
	receive(g.t, g.reached)
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		require.FailNow(t, "what the test waited for never happened")
	}
	return value
}

// background runs f, and returns a function that waits for its error.
func background(t testing.TB, f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error {
		t.Helper()
		return receive(t, done)
	}
}

// together runs f(0) to f(n-1) at once, and returns their errors.
func together(n int, f func(i int) error) []error {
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

// eventually waits for work that the library does in the background.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	require.Eventually(t, holds, patience, time.Millisecond, what)
}

// events records what an observer is told.
type events struct {
	mu  sync.Mutex
	all []rediscaps.Event
}

func (e *events) observe(_ context.Context, event rediscaps.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.all = append(e.all, event)
}

func (e *events) of(op rediscaps.Op, outcome rediscaps.Outcome) []rediscaps.Event {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.all), func(event rediscaps.Event) bool {
		return event.Op != op || event.Outcome != outcome
	})
}
