package link_test

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/link"
)

const timeout = 500 * time.Millisecond

// onFakeClock runs test with a link to a stub.
func onFakeClock(t *testing.T, test func(t *testing.T, l *link.Link, s *stub)) {
	client, s := newStub(t)
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(time.Hour) // The clock stops when this returns, so let the probes end first.
		l := link.New(client, timeout)
		l.AssumeSingleServer()
		test(t, l, s)
	})
}

// silentFor has the stub answer nothing, on any connection, until d has passed.
func (s *stub) silentFor(d time.Duration) {
	end := time.Now().Add(d)
	s.before = func(string, []any) error {
		time.Sleep(time.Until(end))
		return nil
	}
}

func TestHowLongACallWaitsForASilentServer(t *testing.T) {
	for name, c := range map[string]struct {
		backlog, deadline, silence time.Duration
		overloaded                 bool
		want                       error
		says                       string
		after                      time.Duration // give or take one backlog
	}{
		"an idle process gives up after the timeout": {
			silence: time.Minute, want: link.ErrDown, says: "no reply in 500ms", after: timeout,
		},
		"a busy process waits for a reply that it has not read yet": {
			backlog: timeout, silence: 8 * timeout, after: 8 * timeout,
		},
		"a busy process still finds an outage": {
			backlog: timeout, silence: time.Minute, want: link.ErrDown, says: "no reply", after: 12 * timeout,
		},
		"a process that is too busy to tell gives up after 20 timeouts": {
			backlog: 2 * timeout, silence: time.Minute, want: link.ErrBusy, says: "too busy to tell", after: 20 * timeout,
		},
		"quick passes that leave many goroutines waiting prove no outage": {
			overloaded: true, silence: time.Minute, want: link.ErrBusy, says: "too busy to tell", after: 20 * timeout,
		},
		"the caller's deadline holds in a busy process": {
			backlog: timeout / 2, deadline: 2 * timeout, silence: time.Minute,
			want: context.DeadlineExceeded, says: "deadline", after: 2 * timeout,
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
				l.SetBacklog(c.backlog, c.overloaded)
				s.silentFor(c.silence)
				ctx := t.Context()
				if c.deadline > 0 {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, c.deadline)
					defer cancel()
				}
				start := time.Now()
				err := say(ctx, l, "key")
				require.ErrorIs(t, err, c.want)
				if c.want != nil {
					assert.ErrorContains(t, err, c.says)
				}
				assert.InDelta(t, c.after, time.Since(start), float64(c.backlog))
			})
		})
	}
}

func TestAProcessWithManyRunnableGoroutinesDoesNotKeepUp(t *testing.T) {
	var (
		stop  atomic.Bool
		crowd sync.WaitGroup
	)
	for range 200 * runtime.GOMAXPROCS(0) {
		crowd.Go(func() {
			for !stop.Load() {
				runtime.Gosched()
			}
		})
	}
	assert.False(t, link.KeepsUp())
	stop.Store(true)
	crowd.Wait()
	assert.Eventually(t, link.KeepsUp, patience, time.Millisecond)
}

func TestASlowScriptOnAServerThatAnswersOthersIsNoOutage(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
		s.before = func(_ string, keys []any) error {
			if slices.Contains(keys, any("slow")) {
				time.Sleep(time.Minute)
			}
			return nil
		}
		start := time.Now()
		require.ErrorIs(t, say(t.Context(), l, "slow"), link.ErrBusy)
		assert.Equal(t, 4*timeout, time.Since(start))
		assert.NoError(t, say(t.Context(), l, "key"))
	})
}

func TestTheLateErrorOfAWrittenOffSenderStartsNoOutage(t *testing.T) {
	refused := &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	for name, late := range map[string]error{"refused": refused, "broken": io.EOF} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
				back, fail := time.Now().Add(2*timeout), make(chan struct{})
				var failed atomic.Bool
				s.before = func(name string, keys []any) error {
					switch {
					case slices.Contains(keys, any("stuck")):
						<-fail
						failed.Store(true)
						return late
					case failed.Load() && name == "dial":
						return refused
					case failed.Load() && name == "unlink":
						time.Sleep(timeout) // A new outage would last long enough to be seen.
					}
					time.Sleep(time.Until(back))
					return nil
				}
				stuck := &echo{key: "stuck"}
				require.ErrorIs(t, link.Do(t.Context(), l, echoCommand, stuck.key, stuck), link.ErrDown)
				time.Sleep(2 * timeout)
				require.NoError(t, say(t.Context(), l, "key"))

				close(fail)
				synctest.Wait()
				assert.NoError(t, say(t.Context(), l, "key"))
				assert.True(t, stuck.orphaned.Load(), "its command may have run")
			})
		})
	}
}

var getCommand = &link.Command[echo]{Name: "mget", Weight: echoCommand.Weight, Write: echoCommand.Write, Read: echoCommand.Read}

func TestAHugeReplyFailsNoOtherCallOfItsBatch(t *testing.T) {
	for name, c := range map[string]struct {
		takes      time.Duration
		err        error
		hugeSays   string // or nothing, if it succeeds
		othersWait time.Duration
	}{
		"it is slow":                    {takes: 3 * timeout, othersWait: 3 * timeout},
		"it is very slow":               {takes: 6 * timeout, othersWait: 5 * timeout},
		"it is too slow":                {takes: time.Minute, hugeSays: "answers others", othersWait: 5 * timeout},
		"it outgrows the output buffer": {err: io.EOF, hugeSays: "connection to redis broke", othersWait: timeout},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
				s.before = func(_ string, keys []any) error {
					if !slices.Contains(keys, any("huge")) {
						return nil
					}
					time.Sleep(c.takes)
					return c.err
				}
				start, release := time.Now(), l.Hold()
				var calls sync.WaitGroup
				for _, key := range append(tenantKeys(10), "huge", "huge", "last") {
					calls.Go(func() {
						op := &echo{key: key}
						err := link.Do(t.Context(), l, getCommand, key, op)
						if key == "huge" && c.hugeSays != "" {
							assert.ErrorContains(t, err, c.hugeSays)
							assert.NotErrorIs(t, err, link.ErrDown)
							assert.LessOrEqual(t, time.Since(start), 21*timeout)
						} else if assert.NoError(t, err, key) {
							assert.Equal(t, key, op.reply)
						}
						if key != "huge" {
							assert.LessOrEqual(t, time.Since(start), c.othersWait)
						}
					})
					synctest.Wait()
				}
				release()
				calls.Wait()
			})
		})
	}
}

func TestAReadIsSentAgainWhileItsConnectionsBreakAndTheServerIsWell(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
		breaks := 3
		s.before = func(_ string, keys []any) error {
			if !slices.Contains(keys, any("unlucky")) || breaks == 0 {
				return nil
			}
			breaks--
			return io.EOF
		}
		op := &echo{key: "unlucky"}
		require.NoError(t, link.Do(t.Context(), l, getCommand, op.key, op))
		assert.Equal(t, "unlucky", op.reply)
	})
}

func TestACallDoesNotStayQueuedBehindTwoSlowOnes(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
		s.before = func(_ string, keys []any) error {
			if slices.Contains(keys, any("slow")) {
				time.Sleep(3 * timeout)
			}
			return nil
		}
		for range 2 {
			go func() { assert.NoError(t, say(t.Context(), l, "slow")) }()
			synctest.Wait()
		}
		start := time.Now()
		require.NoError(t, say(t.Context(), l, "key"))
		assert.LessOrEqual(t, time.Since(start), timeout/4)
	})
}

type reply string

func (r reply) Error() string { return string(r) }
func (reply) RedisError()     {}

func TestOnlyACommandThatMayHaveRunIsOrphaned(t *testing.T) {
	for text, mayHaveRun := range map[reply]bool{"upstream failure": true, "no upstream host": false, "LOADING data": false} {
		onFakeClock(t, func(t *testing.T, l *link.Link, s *stub) {
			s.before = func(string, []any) error { return text }
			op := &echo{key: "key"}
			require.ErrorIs(t, link.Do(t.Context(), l, echoCommand, op.key, op), link.ErrDown)
			assert.Equal(t, mayHaveRun, op.orphaned.Load(), text)
		})
	}
}

func TestMergedCommandsStayUnder3999Arguments(t *testing.T) {
	const calls, argumentsEach = 30, 333
	wordy := &link.Command[echo]{
		Script: echoCommand.Script,
		Weight: echoCommand.Weight,
		Write: func(args *link.Args, ops []*echo) {
			echoCommand.Write(args, ops)
			args.Add(slices.Repeat([]any{"argument"}, argumentsEach*len(ops))...)
		},
		Read: func(cmd *redis.Cmd, ops []*echo) error {
			if len(cmd.Args()) >= 3999 || len(ops) == 1 {
				return errors.New("the command is too long, or not merged")
			}
			for i, op := range ops {
				op.reply, _ = keysOf(cmd)[i].(string)
			}
			return nil
		},
	}
	onFakeClock(t, func(t *testing.T, l *link.Link, _ *stub) {
		release := l.Hold()
		var all sync.WaitGroup
		for _, key := range tenantKeys(calls) {
			all.Go(func() {
				op := &echo{key: key}
				assert.NoError(t, link.Do(t.Context(), l, wordy, key, op))
				assert.Equal(t, key, op.reply)
			})
		}
		synctest.Wait()
		release()
		all.Wait()
	})
}
