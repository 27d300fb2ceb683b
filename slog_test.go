package rediscaps_test

import (
	"context"
	"log"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// slogged returns what SlogObserver logs of the events, without the times.
func slogged(level slog.Level, all ...rediscaps.Event) string {
	var text strings.Builder
	observe := rediscaps.SlogObserver(slog.New(slog.NewTextHandler(&text, &slog.HandlerOptions{
		Level: level,
		ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
			if attr.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return attr
		},
	})))
	for _, e := range all {
		observe(context.Background(), e)
	}
	return text.String()
}

func TestSlogObserverLogsRareEventsAtTheirLevels(t *testing.T) {
	t.Parallel()
	for start, e := range map[string]rediscaps.Event{
		`ERROR msg="rediscaps: a tenant may be over`: {Outcome: rediscaps.OutcomeOverrun},
		`ERROR msg="rediscaps: load failed"`:         {Op: rediscaps.OpLoad, Outcome: rediscaps.OutcomeFailed, Err: rig.ErrDatabase},
		`ERROR msg="rediscaps: recount failed"`:      {Op: rediscaps.OpRecount, Outcome: rediscaps.OutcomeFailed, Err: rediscaps.ErrConfig},
		`ERROR msg="rediscaps: usage may not have`:   {Op: rediscaps.OpSettle, Outcome: rediscaps.OutcomeFailed, Err: rediscaps.ErrUnavailable},
		`DEBUG msg="rediscaps: a block was taken"`:   {Op: rediscaps.OpPrefetch, Outcome: rediscaps.OutcomeOK},
		`WARN msg="rediscaps: going on without`:      {Outcome: rediscaps.OutcomeFallback},
		`WARN msg="rediscaps: a recount found drift`: {Outcome: rediscaps.OutcomeOK, Drift: -1},
		`WARN msg="rediscaps: a protection is off`:   {Op: rediscaps.OpNotice, Outcome: rediscaps.OutcomeOK, Err: rig.ErrDatabase},
		`ERROR msg="rediscaps: deleted entries may`:  {Op: rediscaps.OpDelete, Outcome: rediscaps.OutcomeDiscarded, Err: rig.ErrDatabase},
		`WARN msg="rediscaps: a loaded value was`:    {Op: rediscaps.OpFill, Outcome: rediscaps.OutcomeDiscarded, Err: rediscaps.ErrTooLarge},
		`INFO msg="rediscaps: a shadow limit`:        {Outcome: rediscaps.OutcomeShadowRefused},
		`DEBUG msg="rediscaps: fill discarded"`:      {Op: rediscaps.OpFill, Outcome: rediscaps.OutcomeDiscarded},
	} {
		assert.Contains(t, slogged(slog.LevelDebug, e), "level="+start)
		assert.Equal(t, strings.HasPrefix(start, "ERROR"), slogged(slog.LevelError, e) != "", start)
	}
}

func TestSlogObserverIsSilentOnOrdinaryTraffic(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	counts, sizes, cache := s.Start(), rig.NewSizePlan(5).Start(s.Server), startCache(s.Server)
	counts.MustCreate(rig.Acme, 1)
	counts.MustRefuse(rig.Acme)
	counts.MustDelete(rig.Acme)
	counts.MustCreate(rig.Acme, 1)
	require.ErrorIs(t, counts.Create(rediscaps.For("")), rediscaps.ErrInvalid)
	require.Error(t, sizes.CheckSize(6))
	s.Advance(rig.SizeRefresh)
	require.NoError(t, sizes.CheckSize(5))
	cache.through("ann", "Ann")
	require.Error(t, cache.ask(t.Context(), "bob", func(context.Context) (string, error) { return "", rediscaps.ErrNotFound }).wait())
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	require.Error(t, cache.Set(gone, "acme", "ann", "Ann"))

	for _, seen := range []*rig.Events{counts.Events, sizes.Events, cache.events} {
		seen.Mu.Lock()
		assert.NotEmpty(t, seen.All)
		assert.Empty(t, slogged(slog.LevelDebug, seen.All...))
		seen.Mu.Unlock()
	}
}

func TestSlogObserverLogsOnlyTheReportThatOverspendsABudget(t *testing.T) {
	t.Parallel()
	rig.MonthWithTimeLeft()
	p := rig.NewShop(t,
		rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 100, Period: rediscaps.Month, Unit: "tokens"},
		rediscaps.Limit{Namespace: "shop", Name: "hourly", Max: 100, Window: time.Hour, Sliding: true, Unit: "tokens"},
		rediscaps.Limit{Namespace: "shop", Name: "streams", Max: 3, Concurrent: true},
	).Start()
	req := rig.Acme.NFor("tokens", 10)
	calls := []*rediscaps.Reservation{p.MustReserve(req), p.MustReserve(req), p.MustReserve(req)}
	for i, used := range []int64{100, 30, 5} {
		require.NoError(t, calls[i].Report("tokens", used))
		require.NoError(t, calls[i].Commit(t.Context()))
	}
	p.MustRefuse(req)

	p.Events.Mu.Lock()
	defer p.Events.Mu.Unlock()
	assert.Regexp(t, `^level=INFO msg="rediscaps: a budget was overspent" store=count op=settle namespace=shop name=monthly `+
		`tenant=acme max=100 used=130 period_end=\S+ amount=30\n$`, slogged(slog.LevelDebug, p.Events.All...))
}

func TestSlogObserverLogsDuplicatesAndRefundsWithTheirID(t *testing.T) {
	t.Parallel()
	rig.MonthWithTimeLeft()
	ctx, p := t.Context(), rig.NewShop(t, rig.TokenBudget(100)).Start()
	call := rig.AcmeTokens(10).ID("007 \"é\"\n")
	_, err := p.Resume(ctx, call)
	require.ErrorIs(t, err, rediscaps.ErrNotFound)
	require.NoError(t, p.Record(ctx, call))
	require.ErrorIs(t, p.Spend(ctx, call), rediscaps.ErrDuplicate)
	require.NoError(t, p.Refund(ctx, call))

	p.Events.Mu.Lock()
	defer p.Events.Mu.Unlock()
	const id = ` tenant=acme id="007 \\"é\\"\\n" `
	assert.Regexp(t, `^level=DEBUG msg="rediscaps: a request was a duplicate" .*`+id+`.*\n`+
		`level=INFO msg="rediscaps: a charge was refunded" .*`+id+`amount=10\n$`, slogged(slog.LevelDebug, p.Events.All...))
}

func TestSlogObserverLogsASetThatIsTooLarge(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = 3 })
	require.ErrorIs(t, p.Set(t.Context(), "acme", "ann", "Annabel"), rediscaps.ErrTooLarge)
	assert.Contains(t, slogged(slog.LevelError, p.events.Of(rediscaps.OpSet, rediscaps.OutcomeFailed)...), "set failed")
}

func TestSlogObserverNamesTheCounterAndItsNumbers(t *testing.T) {
	t.Parallel()
	limit := rig.Projects(5)
	limit.Variables = []string{"user", "region"}
	key := rig.NewShop(t, limit).Start().CounterOf(rig.Acme.With("user", "ann").With("region", "eu"), "projects").Key
	assert.Equal(t, `level=WARN msg="rediscaps: a recount found drift" store=count op=recount namespace=shop name=projects `+
		`tenant=acme variables.region=eu variables.user=ann max=5 used=3 amount=1 drift=2 error="the database is on fire"`+"\n",
		slogged(slog.LevelInfo, rediscaps.Event{
			Store: rediscaps.StoreCount, Op: rediscaps.OpRecount, Outcome: rediscaps.OutcomeOK,
			Counter: rediscaps.Counter{Key: key, Max: 5, Used: 3}, Amount: 1, Drift: 2, Err: rig.ErrDatabase,
		}))
}

func TestSlogObserverWithoutALoggerUsesTheDefault(t *testing.T) {
	var text strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&text) // slog's default handler writes there.
	rediscaps.SlogObserver(nil)(t.Context(), rediscaps.Event{Outcome: rediscaps.OutcomeFallback})
	assert.Contains(t, text.String(), "WARN rediscaps: going on without Redis")
}

func TestObserversCallsEachInTurn(t *testing.T) {
	t.Parallel()
	var calls []string
	named := func(name string) func(context.Context, rediscaps.Event) {
		return func(_ context.Context, e rediscaps.Event) { calls = append(calls, name+" "+string(e.Op)) }
	}
	given := []func(context.Context, rediscaps.Event){nil, named("first"), named("second")}
	rediscaps.Observers(given...)(t.Context(), rediscaps.Event{Op: rediscaps.OpSet})
	rediscaps.Observers()(t.Context(), rediscaps.Event{})
	assert.Equal(t, []string{"first set", "second set"}, calls)
	assert.Nil(t, given[0], "the caller's slice is left alone")
}

// logLines receives what the default logger writes.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestAnObserversPanicIsLoggedAndChangesNothingElse(t *testing.T) {
	lines := make(logLines, 100)
	defer log.SetOutput(log.Writer())
	log.SetOutput(lines)
	broken := func(context.Context, rediscaps.Event) { panic("boom") }

	// The recount's event comes on a goroutine of the limiter's, the others on ours.
	p := rig.NewShop(t, rig.Projects(2)).Start(func(cfg *rediscaps.CountConfig) { cfg.Observer = broken })
	p.MustCreate(rig.Acme, 2)
	p.MustRefuse(rig.Acme)
	assert.Zero(t, p.CounterOf(rig.Acme, "projects").Reserved)
	for line := ""; !strings.Contains(line, "op=recount"); {
		line = rig.Receive(t, lines)
		assert.Regexp(t, `ERROR rediscaps: an observer panicked op=\w+ panic=boom stack=.*slog_test.go`, line)
	}

	reached := false
	rediscaps.Observers(broken, func(context.Context, rediscaps.Event) { reached = true })(t.Context(), rediscaps.Event{})
	assert.True(t, reached)
}

type brokenLog struct{ writes int }

func (l *brokenLog) Write([]byte) (int, error) {
	l.writes++
	panic("this panic is part of a test")
}

func TestAPanicOfTheDefaultLoggerIsContainedToo(t *testing.T) {
	broken := new(brokenLog)
	defer log.SetOutput(log.Writer())
	log.SetOutput(broken)
	rediscaps.Observers(rediscaps.SlogObserver(nil))(t.Context(), rediscaps.Event{Outcome: rediscaps.OutcomeFallback})
	assert.Equal(t, 2, broken.writes)
}

// defaultLog keeps the default logger's lines about the namespace "logged".
type defaultLog struct {
	mu    sync.Mutex
	lines []string
}

func captureDefaultLog(t *testing.T) *defaultLog {
	l, before := new(defaultLog), log.Writer()
	log.SetOutput(l)
	t.Cleanup(func() { log.SetOutput(before) })
	return l
}

func (l *defaultLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if strings.Contains(string(p), "namespace=logged") {
		l.lines = append(l.lines, string(p))
	}
	return len(p), nil
}

// take returns the lines since its last call.
func (l *defaultLog) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer func() { l.lines = nil }()
	return strings.Join(l.lines, "")
}

var loggedCap = rediscaps.Limit{Namespace: "logged", Name: "projects", Max: 1}

func TestWithNoObserverEachKindOfWarningGetsALineAMinute(t *testing.T) {
	logged := captureDefaultLog(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, table := t.Context(), capstest.NewTable()
		limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{loggedCap}, Counter: table.Counter})
		require.NoError(t, err)
		create := func(ctx context.Context, req rediscaps.Request) error { return limiter.Do(ctx, req, table.Create(req)) }
		after := func(d time.Duration) string {
			time.Sleep(d)
			synctest.Wait()
			return logged.take()
		}
		gone, cancel := context.WithCancel(ctx)
		cancel()
		late, err := limiter.Reserve(ctx, rig.Acme)
		require.NoError(t, err)
		time.Sleep(2 * rig.Lease)
		require.NoError(t, create(ctx, rig.Acme))
		require.ErrorIs(t, create(ctx, rig.Acme), rediscaps.ErrLimitExceeded)
		require.ErrorIs(t, create(ctx, rediscaps.For("")), rediscaps.ErrInvalid)
		require.ErrorIs(t, create(gone, rediscaps.For("gone")), context.Canceled)
		assert.Empty(t, after(0), "refusals, bad requests and cancelled callers")

		table.SetError(rig.ErrDatabase)
		for i := range 100 {
			require.ErrorIs(t, create(ctx, rediscaps.For(strconv.Itoa(i))), rig.ErrDatabase)
		}
		assert.Regexp(t, `^.*ERROR rediscaps: recount failed.* count=1\n.*ERROR rediscaps: reserve failed.*on fire" count=1\n$`, after(0))
		table.SetError(nil)
		table.Insert(rig.Acme)
		require.ErrorIs(t, late.Commit(ctx), rediscaps.ErrOverrun)
		require.ErrorIs(t, limiter.Spend(ctx, rig.Acme), rediscaps.ErrConfig)
		during := after(59 * time.Second)
		assert.Regexp(t, `ERROR rediscaps: a tenant may be over its limit.* tenant=acme .* count=1\n`, during)
		assert.Regexp(t, `ERROR rediscaps: reserve failed.*Spend.* count=1\n`, during)
		assert.NotContains(t, during, "on fire")
		assert.Regexp(t, `reserve failed.* tenant=99 .* count=99\n`, after(time.Second))
		assert.Empty(t, after(time.Hour))

		table.Insert(rig.Acme)
		require.NoError(t, limiter.Refresh(ctx, rediscaps.For("other")))
		table.Insert(rediscaps.For("other"))
		require.NoError(t, limiter.Refresh(ctx, rediscaps.For("other")))
		assert.Regexp(t, `WARN rediscaps: a recount found drift.* tenant=other .* drift=1 count=1\n`, after(0))
	})
}

func TestWithNoObserverEveryStoreTellsOfAWrongPort(t *testing.T) {
	logged, limits := captureDefaultLog(t), []rediscaps.Limit{loggedCap}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	client := redis.NewClient(&redis.Options{Addr: listener.Addr().String(), MaxRetries: -1})
	defer func() { _ = client.Close() }()
	const warning = `WARN rediscaps: going on without Redis store=`

	table := capstest.NewTable()
	counts, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: limits, Counter: table.Counter})
	require.NoError(t, err)
	require.NoError(t, counts.Do(t.Context(), rig.Acme, table.Create(rig.Acme)))
	assert.Contains(t, logged.take(), warning+"count")

	sizes, err := rediscaps.NewSizeLimiter(client, rediscaps.SizeConfig{
		Limits: limits, MaxFunc: func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return 1, nil },
	})
	require.NoError(t, err)
	require.NoError(t, sizes.Check(t.Context(), rig.Acme, 1))
	assert.Contains(t, logged.take(), warning+"size")

	cache, err := rediscaps.NewHashStore[int](client, rediscaps.HashConfig{Namespace: "logged", Name: "users", TTL: time.Hour})
	require.NoError(t, err)
	_, err = cache.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) (int, error) { return 1, nil })
	require.NoError(t, err)
	assert.Contains(t, logged.take(), warning+"hash")
}

func TestWithNoObserverANoticeIsLogged(t *testing.T) {
	logged := captureDefaultLog(t)
	rig.ShopOn(rig.HideInfo(t), loggedCap).Start(rig.Unobserved).MustCreate(rig.Acme, 1)
	rig.Eventually(t, "the notice is logged", func() bool { return strings.Contains(logged.take(), "WARN rediscaps: a protection is off") })
}
