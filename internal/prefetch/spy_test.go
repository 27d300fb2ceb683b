package prefetch_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
	"github.com/rediscaps/rediscaps/internal/store"
)

// step is a method of the store that a spy watches.
type step int

const (
	reserve step = iota
	fetch
	settle
	steps
)

// spy is a store whose calls a test can count and hold up.
type spy struct {
	store.BlockStore

	mu      sync.Mutex
	counts  [steps]int
	traps   [steps]func(call func())
	blocked int    // refusals in a row by counters with blocks
	waiting func() // or nil
}

func (s *spy) count(of step) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[of]
}

// once has trap make the next call of a step.
func (s *spy) once(of step, trap func(call func())) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.traps[of] = trap
}

// hold stops the next call of a step before it is sent.
func (s *spy) hold(of step) (arrived <-chan struct{}, release func()) {
	here, released := make(chan struct{}), make(chan struct{})
	s.once(of, func(call func()) {
		close(here)
		<-released
		call()
	})
	return here, func() { close(released) }
}

// whileWaiting has a request call f whenever it has polled a few times for blocks.
func (s *spy) whileWaiting(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting, s.blocked = f, 0
}

func (s *spy) run(of step, call func()) {
	s.mu.Lock()
	trap := s.traps[of]
	s.traps[of] = nil
	s.counts[of]++
	s.mu.Unlock()
	if trap != nil {
		trap(call)
	} else {
		call()
	}
}

func (s *spy) Take(ctx context.Context, step store.Step) (granted bool, err error) {
	const polls = 4
	s.mu.Lock()
	waiting := s.waiting
	if s.blocked < polls {
		waiting = nil
	} else {
		s.blocked = 0
	}
	s.mu.Unlock()
	if waiting != nil {
		waiting()
	}

	s.run(reserve, func() { granted, err = s.BlockStore.Take(ctx, step) })
	s.mu.Lock()
	defer s.mu.Unlock()
	if !granted && slices.ContainsFunc(step.Parts, func(c store.Part) bool { return c.State != nil && c.State.Blocked > 0 }) {
		s.blocked++
	}
	return granted, err
}

func (s *spy) TakeBlock(ctx context.Context, step store.Step, longest time.Duration) (life time.Duration, err error) {
	wanted := step.Parts[0]
	step.Parts[0].Amount = 0 // A trap may leave the call out.
	s.run(fetch, func() {
		step.Parts[0] = wanted
		life, err = s.BlockStore.TakeBlock(ctx, step, longest)
	})
	return life, err
}

func (s *spy) Apply(ctx context.Context, step store.Step) (err error) {
	if slices.ContainsFunc(step.Parts, func(p store.Part) bool { return p.Action == store.Renew || p.Action >= store.Release }) {
		return s.BlockStore.Apply(ctx, step)
	}
	s.run(settle, func() { err = s.BlockStore.Apply(ctx, step) })
	return err
}

// wire is a hook that counts, breaks and repeats a client's commands.
type wire struct {
	trips     atomic.Int64
	down      atomic.Bool
	twice     atomic.Bool // every script runs twice, as after a lost reply
	loseBlock atomic.Bool // the reply to the next fetch never comes

	mu   sync.Mutex
	sent [][]any // the commands that have taken or given back a block
}

var (
	fetchSHA  = link.NewScript(script.Source(os.DirFS("../.."), "prefetch")).SHA()
	applySHA  = link.NewScript(script.Source(os.DirFS("../.."), "apply")).SHA()
	endsGrant = regexp.MustCompile(`"action":"(commit|roll_back|revoke|give_back)"`)
)

// replyError is an error as a server would send it.
type replyError string

func (e replyError) Error() string { return string(e) }
func (replyError) RedisError()     {}

const errSwitchedOff = replyError("MASTERDOWN the test has switched Redis off")

// errGarbled is no timeout, after which the command would be sent again.
var errGarbled = errors.New("the reply could not be read")

func (*wire) DialHook(next redis.DialHook) redis.DialHook { return next }

func (w *wire) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return w.send([]redis.Cmder{cmd}, func() error {
			cmd.SetErr(next(ctx, cmd)) // The client does that only after its hooks.
			return cmd.Err()
		})
	}
}

func (w *wire) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return w.send(cmds, func() error { return next(ctx, cmds) })
	}
}

// scriptOf returns the SHA of the script that cmd runs, if any.
func scriptOf(cmd redis.Cmder) string {
	switch cmd.Name() {
	case "evalsha":
		return fmt.Sprint(cmd.Args()[1])
	case "eval":
		return link.NewScript(fmt.Sprint(cmd.Args()[1])).SHA()
	}
	return ""
}

func firstNumber(cmd redis.Cmder) int64 {
	script, _ := cmd.(*redis.Cmd)
	reply, _ := script.Int64Slice()
	return reply[0]
}

func failAll(cmds []redis.Cmder, err error) error {
	for _, cmd := range cmds {
		cmd.SetErr(err)
	}
	return err
}

func (w *wire) send(cmds []redis.Cmder, next func() error) error {
	if w.down.Load() {
		return failAll(cmds, errSwitchedOff)
	}
	if scriptOf(cmds[0]) == "" {
		return next()
	}
	w.trips.Add(1)
	err := next()
	if err == nil && w.twice.Load() {
		err = next()
	}
	for _, cmd := range cmds {
		if cmd.Err() != nil {
			continue
		}
		sha := scriptOf(cmd)
		if sha == fetchSHA && w.loseBlock.Swap(false) {
			return failAll(cmds, errGarbled)
		}
		if sha == applySHA && endsGrant.MatchString(fmt.Sprintf("%s", cmd.Args())) || sha == fetchSHA && firstNumber(cmd) > 0 {
			w.mu.Lock()
			w.sent = append(w.sent, slices.Clone(cmd.Args()))
			w.mu.Unlock()
		}
	}
	return err
}

// takeSent returns the block commands since the last call.
func (w *wire) takeSent() (commands [][]any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	commands, w.sent = w.sent, nil
	return commands
}
