package link_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

const patience = 20 * time.Second

// shortTimeout is for a test that waits a timeout out, and needs a reply within one.
const shortTimeout = 2500 * time.Millisecond

// echo is an op whose reply is its key. A key with "bad" in it fails its script.
type echo struct {
	key, reply string
	orphaned   atomic.Bool
}

var (
	echoScript = link.NewScript(`
		for _, key in ipairs(KEYS) do
			if string.find(key, 'bad') then return redis.error_reply('ERR bad key') end
		end
		return KEYS`)

	echoCommand = &link.Command[echo]{
		Script: func(*echo) *link.Script { return echoScript },
		Weight: func(*echo) int { return 1 },
		Write: func(args *link.Args, ops []*echo) {
			for _, op := range ops {
				args.Key(op.key)
			}
		},
		Read: func(cmd *redis.Cmd, ops []*echo) error {
			replies, err := cmd.StringSlice()
			for i, reply := range replies {
				ops[i].reply = reply
			}
			return err
		},
		Orphan: func(op *echo) { op.orphaned.Store(true) },
	}
)

func say(ctx context.Context, l *link.Link, key string) error {
	op := &echo{key: key}
	if err := link.Do(ctx, l, echoCommand, key, op); err != nil {
		return err
	}
	if op.reply != key {
		return fmt.Errorf("%q got the reply %q", key, op.reply)
	}
	return nil
}

// tap sees a client's scripts and probes, and can freeze them.
type tap struct {
	frozen sync.RWMutex
	seen   func(ctx context.Context, cmd redis.Cmder)
	trips  atomic.Int32
}

func (p *tap) DialHook(next redis.DialHook) redis.DialHook { return next }

func (p *tap) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		p.pass(ctx, cmd)
		return next(ctx, cmd)
	}
}

func (p *tap) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		p.pass(ctx, cmds...)
		return next(ctx, cmds)
	}
}

func (p *tap) pass(ctx context.Context, cmds ...redis.Cmder) {
	if name := cmds[0].Name(); strings.HasPrefix(name, "eval") {
		p.trips.Add(1)
		for _, cmd := range cmds {
			p.seen(ctx, cmd)
		}
	} else if name != "unlink" {
		return
	}
	p.frozen.RLock()
	defer p.frozen.RUnlock()
}

func newTap(t *testing.T) (*redis.Client, *tap) {
	client := redis.NewClient(&redis.Options{Addr: redistest.Start(t)})
	t.Cleanup(func() { _ = client.Close() })
	return client, newTapOn(client)
}

func newTapOn(client *redis.Client) *tap {
	p := &tap{seen: func(context.Context, redis.Cmder) {}}
	client.AddHook(p)
	return p
}

// crowd lets no reply through until all the calls are under way.
func crowd(t *testing.T, l *link.Link, p *tap, keys []string) []error {
	p.frozen.Lock()
	errs := make([]error, len(keys))
	var started, calls sync.WaitGroup
	started.Add(len(keys))
	for i, key := range keys {
		calls.Go(func() {
			started.Done()
			errs[i] = say(t.Context(), l, key)
		})
	}
	started.Wait()
	p.frozen.Unlock()
	calls.Wait()
	return errs
}

func tenantKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("{tenant%d}:%d", i%7, i)
	}
	return keys
}

func TestConcurrentCallsShareRoundTripsAndKeepTheirOwnReplies(t *testing.T) {
	client, p := newTap(t)
	p.seen = func(_ context.Context, cmd redis.Cmder) {
		assert.LessOrEqual(t, cmd.Args()[2], 128, "keys in one script call")
	}
	// The script is new to the server, so NOSCRIPT must fail nobody either.
	require.NoError(t, errors.Join(crowd(t, link.New(client, patience), p, tenantKeys(5000))...))
	assert.Less(t, p.trips.Load(), int32(500))
}

func TestOneCallersErrorFailsNoNeighbour(t *testing.T) {
	client, p := newTap(t)
	keys := tenantKeys(200)
	keys[150] = "{bad}"
	for i, err := range crowd(t, link.New(client, patience), p, keys) {
		if i == 150 {
			assert.ErrorContains(t, err, "bad key")
		} else {
			assert.NoError(t, err)
		}
	}
}

func TestOnlyAPlainClientMergesHashTags(t *testing.T) {
	client, p := newTap(t)
	p.seen = func(_ context.Context, cmd redis.Cmder) {
		keys := cmd.Args()[3:]
		for _, key := range keys {
			assert.Equal(t, fmt.Sprint(keys[0])[:9], fmt.Sprint(key)[:9])
		}
	}
	wrapped := struct{ redis.UniversalClient }{client}
	require.NoError(t, errors.Join(crowd(t, link.New(wrapped, patience), p, tenantKeys(500))...))
}

func TestAnAutoPipelinerWillDoAsAClient(t *testing.T) {
	for name, open := range map[string]func(redis.UniversalClient) (*redis.AutoPipeliner, error){
		"AutoPipeline": redis.UniversalClient.AutoPipeline, "AsyncAutoPipeline": redis.UniversalClient.AsyncAutoPipeline,
	} {
		t.Run(name, func(t *testing.T) {
			client, p := newTap(t)
			auto, err := open(client)
			require.NoError(t, err)
			l := link.New(auto, patience)
			require.NoError(t, say(t.Context(), l, "alone"))
			require.NoError(t, errors.Join(crowd(t, l, p, tenantKeys(100))...))
		})
	}
}

func TestACallSentAloneKeepsItsContextValues(t *testing.T) {
	type traceKey struct{}
	client, p := newTap(t)
	var trace atomic.Value
	p.seen = func(ctx context.Context, _ redis.Cmder) { trace.Store(ctx.Value(traceKey{})) }
	require.NoError(t, say(context.WithValue(t.Context(), traceKey{}, "span"), link.New(client, patience), "key"))
	assert.Equal(t, "span", trace.Load())
}

func TestEachCallerKeepsItsOwnDeadline(t *testing.T) {
	client, p := newTap(t)
	l := link.New(client, patience)
	sent := make(chan struct{}, 8)
	p.seen = func(context.Context, redis.Cmder) { sent <- struct{}{} }

	p.frozen.Lock()
	patient := make(chan error)
	go func() { patient <- say(t.Context(), l, "patient") }()
	<-sent
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-sent
		cancel()
	}()
	hasty := &echo{key: "hasty"}
	require.ErrorIs(t, link.Do(ctx, l, echoCommand, hasty.key, hasty), context.Canceled)
	assert.False(t, hasty.orphaned.Load(), "not before its command has run")

	p.frozen.Unlock()
	require.NoError(t, <-patient)
	require.Eventually(t, hasty.orphaned.Load, patience, time.Millisecond)
}

func TestAReplyThatHasComeOutlastsANeighboursRetry(t *testing.T) {
	client, p := newTap(t)
	require.NoError(t, say(t.Context(), link.New(client, patience), "loads the script"))

	// The two bad keys share a command, so each is sent again, alone.
	retrying, resume := make(chan struct{}, 2), make(chan struct{})
	p.seen = func(_ context.Context, cmd redis.Cmder) {
		if args := cmd.Args(); len(args) == 4 && args[3] != "{good}" {
			retrying <- struct{}{}
			<-resume
		}
	}
	l := link.New(struct{ redis.UniversalClient }{client}, patience)
	release := l.Hold()
	var neighbours sync.WaitGroup
	defer neighbours.Wait()
	defer close(resume)
	for _, key := range []string{"{bad}1", "{bad}2"} {
		neighbours.Go(func() { assert.ErrorContains(t, say(t.Context(), l, key), "bad key") })
	}
	ctx, cancel := context.WithCancel(t.Context())
	good, result := &echo{key: "{good}"}, make(chan error)
	go func() { result <- link.Do(ctx, l, echoCommand, good.key, good) }()
	require.Eventually(t, func() bool { return l.Queued() == 3 }, patience, time.Millisecond)
	release()

	<-retrying
	cancel()
	require.NoError(t, <-result, "its command has run, and nobody else would undo it")
	assert.Equal(t, good.key, good.reply)
	assert.False(t, good.orphaned.Load())
}

func TestAFrozenServerIsWaitedForOnlyOnce(t *testing.T) {
	for name, callerLeaves := range map[string]bool{"a caller times out": false, "every caller leaves first": true} {
		t.Run(name, func(t *testing.T) {
			client, n := newNetwork(t, redis.Options{})
			p := newTapOn(client)
			l := link.New(client, 200*time.Millisecond)
			thaw := n.freeze()
			require.Eventually(t, func() bool {
				ctx := t.Context()
				if callerLeaves {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, 5*time.Millisecond)
					defer cancel()
				}
				return errors.Is(say(ctx, l, "key"), link.ErrDown)
			}, patience, time.Millisecond)

			trips := p.trips.Load()
			for range 1000 {
				require.ErrorIs(t, say(t.Context(), l, "key"), link.ErrDown)
			}
			assert.Equal(t, trips, p.trips.Load(), "they were never sent")

			thaw()
			require.Eventually(t, func() bool { return say(t.Context(), l, "key") == nil }, patience, time.Millisecond)
		})
	}
}

func TestAFullQueueRefusesAllButEssentialCalls(t *testing.T) {
	client, p := newTap(t)
	l := link.New(client, patience)
	p.frozen.Lock()
	defer p.frozen.Unlock()

	// Callers who leave keep their places until a sender is free.
	leaving := func(cmd *link.Command[echo]) error {
		return link.Do(leavesAtOnce{Context: context.Background(), asked: new(int)}, l, cmd, "key", &echo{key: "key"})
	}
	for range 8 {
		trips := p.trips.Load()
		require.Eventually(t, func() bool {
			go func() { _ = say(t.Context(), l, "key") }()
			return p.trips.Load() > trips || p.trips.Load() == 8
		}, patience, time.Millisecond)
	}
	for l.Queued() < link.MaxQueue {
		require.Error(t, leaving(echoCommand))
	}
	require.ErrorIs(t, say(t.Context(), l, "key"), link.ErrBusy)

	essential := *echoCommand
	essential.Essential = true
	require.ErrorIs(t, leaving(&essential), context.Canceled)
}

// leavesAtOnce is a context that is cancelled just after its call has begun.
type leavesAtOnce struct {
	context.Context //nolint:containedctx // it is one
	asked           *int
}

func (leavesAtOnce) Done() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}

func (c leavesAtOnce) Err() error {
	if *c.asked++; *c.asked == 1 {
		return nil
	}
	return context.Canceled
}
