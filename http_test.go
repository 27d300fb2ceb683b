package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func createsOverHTTP(s *rig.Shop) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		s.Table.Insert(rig.Acme)
		w.WriteHeader(http.StatusCreated)
	}
}

func TestMiddlewareAnswers402AtTheLimitWithoutTheHandler(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	web := rig.SiteOf(s.Start(), createsOverHTTP(s))
	created := web.Post()
	assert.Equal(t, http.StatusCreated, created.Status)
	assert.Empty(t, created.Header.Get("RateLimit-Limit"))

	refused := web.Post()
	assert.Equal(t, http.StatusPaymentRequired, refused.Status)
	assert.Equal(t, "application/problem+json", refused.Header.Get("Content-Type"))
	assert.Empty(t, refused.Header.Get("Retry-After"))
	assert.EqualValues(t, 1, s.Table.Total("acme"))
}

func TestMiddlewareCommitsAStatusBelow400(t *testing.T) {
	t.Parallel()
	writes := func(statuses ...int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			for _, status := range statuses {
				w.WriteHeader(status)
			}
		}
	}
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		status  int
	}{
		"nothing": {writes(), 200}, "201": {writes(201), 201}, "399": {writes(399), 399},
		"400": {writes(400), 400}, "500": {writes(500), 500},
		"103 and 201": {writes(103, 201), 201}, "103 and 409": {writes(103, 409), 409},
		"201 and 500": {writes(201, 500), 201}, "500 and 201": {writes(500, 201), 500},
		"a body and 500": {func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "done")
			w.WriteHeader(http.StatusInternalServerError)
		}, 200},
		"a panic": {func(http.ResponseWriter, *http.Request) { panic("boom") }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			p := rig.NewShop(t, rig.Projects(1)).Start()
			assert.Equal(t, c.status, rig.SiteOf(p, c.handler).Post().Status)
			rig.AssertEndedOverHTTP(p, c.status != 0 && c.status < 400)
		})
	}
}

func TestMiddlewareCommitsAfterTheClientHasGone(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1)).Start()
	var web *rig.Site
	web = rig.SiteOf(p, func(w http.ResponseWriter, r *http.Request) {
		web.CloseClientConnections()
		<-r.Context().Done()
		w.WriteHeader(http.StatusCreated)
	})
	assert.Zero(t, web.Post().Status)
	rig.AssertEndedOverHTTP(p, true)
}

func TestMiddlewareAnswers503OnlyWhenNothingCanDecide(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start()
	web := rig.SiteOf(p, createsOverHTTP(s))
	p.SetDown(true)
	assert.Equal(t, http.StatusCreated, web.Post().Status)

	s.Table.SetError(rig.ErrDatabase)
	reply := web.Post()
	assert.Equal(t, http.StatusServiceUnavailable, reply.Status)
	assert.NotContains(t, reply.Body, "fire")
	assert.EqualValues(t, 1, s.Table.Total("acme"))
}

func TestBothMiddlewaresGiveTheirErrorsToTheErrorHandler(t *testing.T) {
	t.Parallel()
	handle := func(w http.ResponseWriter, r *http.Request, err error) {
		_, _ = fmt.Fprint(w, r.Method, " ", rediscaps.StatusCode(err))
	}
	s := rig.NewShop(t, rig.Projects(0))
	counts := s.Start(func(cfg *rediscaps.CountConfig) { cfg.ErrorHandler = handle })
	sizes, err := rediscaps.NewSizeLimiter(s.Dial(), rediscaps.SizeConfig{Limits: s.Limits, ErrorHandler: handle, Timeout: rig.Patience})
	require.NoError(t, err)
	failing := func(err error) rediscaps.RequestFunc {
		return func(*http.Request) (rediscaps.Request, error) { return rediscaps.For(""), err }
	}
	for _, c := range []struct {
		requestOf   rediscaps.RequestFunc
		count, size string
	}{
		{rig.AlwaysAcme, "POST 402", "POST 413"},
		{failing(rediscaps.WithStatus(errors.New("no token"), http.StatusUnauthorized)), "POST 401", "POST 401"},
		{failing(rig.ErrDatabase), "POST 500", "POST 500"},
		{failing(nil), "POST 400", "POST 400"},
		{nil, "POST 500", "POST 500"},
	} {
		assert.Equal(t, c.count, rig.NewSite(t, counts.Middleware(c.requestOf)(createsOverHTTP(s))).Post().Body)
		assert.Equal(t, c.size, rig.NewSite(t, sizes.Middleware(c.requestOf)(createsOverHTTP(s))).Upload("x").Body)
	}
	assert.Zero(t, s.Table.Total("acme"))
}

func windowOverHTTP(limit int64, window time.Duration) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "per " + window.String(), Max: limit, Window: window}
}

// assertRateLimit allows for the real time that passes on a real server.
func assertRateLimit(t *testing.T, reply rig.SiteReply, status int, limit, remaining string, reset time.Duration) {
	t.Helper()
	assert.Equal(t, status, reply.Status)
	assert.Equal(t, limit, reply.Header.Get("RateLimit-Limit"))
	assert.Equal(t, remaining, reply.Header.Get("RateLimit-Remaining"))
	seconds, err := strconv.Atoi(reply.Header.Get("RateLimit-Reset"))
	require.NoError(t, err)
	assert.InDelta(t, reset.Seconds(), seconds, 60)
}

func TestRateLimitHeadersAreForTheTightestWindow(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	trial := windowOverHTTP(1, 2*time.Hour)
	trial.Shadow = true
	for _, observed := range []func(*rediscaps.CountConfig){func(*rediscaps.CountConfig) {}, rig.Unobserved} {
		s := rig.NewShop(t, rig.Projects(4), windowOverHTTP(2, time.Hour), windowOverHTTP(3, day), trial)
		web := rig.SiteOf(s.Start(observed), createsOverHTTP(s))

		first := web.Post()
		assertRateLimit(t, first, http.StatusCreated, "2", "1", time.Hour)
		assert.Empty(t, first.Header.Get("Retry-After"))
		s.Advance(20 * time.Minute)
		assertRateLimit(t, web.Post(), http.StatusCreated, "2", "0", 40*time.Minute)
		refused := web.Post()
		assertRateLimit(t, refused, http.StatusTooManyRequests, "2", "0", 40*time.Minute)
		assert.Equal(t, refused.Header.Get("RateLimit-Reset"), refused.Header.Get("Retry-After"))

		s.Advance(40 * time.Minute)
		assertRateLimit(t, web.Post(), http.StatusCreated, "3", "0", day-time.Hour)
	}
}

func TestOfWindowsEquallyTightTheHeadersNameTheLonger(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, windowOverHTTP(1, time.Hour), windowOverHTTP(1, 5*time.Hour), windowOverHTTP(rediscaps.Unlimited, 9*time.Hour))
	web := rig.SiteOf(s.Start(), createsOverHTTP(s))
	assertRateLimit(t, web.Post(), http.StatusCreated, "1", "0", 5*time.Hour)
	assertRateLimit(t, web.Post(), http.StatusTooManyRequests, "1", "0", 5*time.Hour)
}

func TestMiddlewareSendsRetryAfterOnlyIfWaitingCanHelp(t *testing.T) {
	t.Parallel()
	never := rig.NewShop(t, windowOverHTTP(0, time.Hour))
	reply := rig.SiteOf(never.Start(), createsOverHTTP(never)).Post()
	assert.Equal(t, http.StatusTooManyRequests, reply.Status)
	assert.Empty(t, reply.Header.Get("Retry-After"))

	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	p.MustReserve(rig.Acme)
	reply = rig.SiteOf(p, createsOverHTTP(s)).Post()
	assert.Equal(t, http.StatusPaymentRequired, reply.Status)
	assert.Regexp(t, `^[1-9]\d*$`, reply.Header.Get("Retry-After"), "the create in flight may fail")
}

func TestAHangUpWithNothingWrittenFreesTheSlotUnlessItWasUsed(t *testing.T) {
	t.Parallel()
	for _, created := range []bool{false, true} {
		s := rig.NewShop(t, rig.Projects(1))
		p := s.Start()
		var web *rig.Site
		web = rig.SiteOf(p, func(_ http.ResponseWriter, r *http.Request) {
			if created {
				s.Table.Insert(rig.Acme)
			}
			web.CloseClientConnections()
			<-r.Context().Done()
		})
		assert.Zero(t, web.Post().Status)
		if !created {
			p.MustCreate(rig.Acme, 1)
		}
		p.MustRefuse(rig.Acme)
	}
}

func TestStackedMiddlewaresReportTheTightestWindow(t *testing.T) {
	t.Parallel()
	for _, other := range []rediscaps.Limit{windowOverHTTP(100, time.Hour), windowOverHTTP(2, time.Hour)} {
		for _, tightFirst := range []bool{true, false} {
			s := rig.NewShop(t, windowOverHTTP(2, 5*time.Hour))
			outer, inner := s.Start(), rig.ShopOn(s.Server, other).Start()
			if !tightFirst {
				outer, inner = inner, outer
			}
			web := rig.SiteOf(outer, inner.Middleware(rig.AlwaysAcme)(createsOverHTTP(s)).ServeHTTP)
			assertRateLimit(t, web.Post(), http.StatusCreated, "2", "1", 5*time.Hour)
		}
	}
}

func TestRateLimitHeadersNeverDescribeAGlobalLimit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.AsGlobal(windowOverHTTP(1, time.Hour)), windowOverHTTP(10, 5*time.Hour))
	web := rig.SiteOf(s.Start(), createsOverHTTP(s))
	assertRateLimit(t, web.Post(), http.StatusCreated, "10", "9", 5*time.Hour)

	refused := web.Post()
	assert.Equal(t, http.StatusTooManyRequests, refused.Status)
	assert.NotEmpty(t, refused.Header.Get("Retry-After"))
	for _, name := range []string{"RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"} {
		assert.Empty(t, refused.Header.Get(name))
	}
}

// proxyOf puts p's middleware before a ReverseProxy to upstream.
func proxyOf(p *rig.Process, upstream http.HandlerFunc) *rig.Site {
	target, err := url.Parse(rig.NewSite(p.Shop.T, upstream).URL)
	require.NoError(p.Shop.T, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	return rig.SiteOf(p, proxy.ServeHTTP)
}

// budgetOverHTTP goes by the real date, so it waits if the year is about to end.
func budgetOverHTTP(limit int64) rediscaps.Limit {
	rig.MonthWithTimeLeft()
	return rediscaps.Limit{Namespace: "shop", Name: "yearly", Max: limit, Period: rediscaps.Year}
}

func TestRateLimitHeadersComeOnceThroughAProxy(t *testing.T) {
	t.Parallel()
	names, ours := []string{"RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"}, []string{"10", "9", "3600"}
	for name, c := range map[string]struct {
		upstream [][]string
		want     []string
	}{
		"none":         {nil, ours},
		"looser":       {[][]string{{"100", "99", "5"}}, ours},
		"tighter":      {[][]string{{"100", "2", "5"}}, []string{"100", "2", "5"}},
		"two":          {[][]string{{"100", "4", "5"}, {"7", "3", "60"}}, []string{"7", "3", "60"}},
		"in part":      {[][]string{{"100", "2"}}, ours},
		"not a number": {[][]string{{"100", "few", "5"}}, ours},
	} {
		for _, hints := range []bool{false, true} {
			reply := proxyOf(rig.NewShop(t, windowOverHTTP(10, time.Hour)).Start(), func(w http.ResponseWriter, _ *http.Request) {
				if hints {
					w.WriteHeader(http.StatusEarlyHints)
				}
				for _, values := range c.upstream {
					for i, value := range values {
						w.Header().Add(names[i], value)
					}
				}
			}).Post()
			for i, header := range names {
				assert.Equal(t, c.want[i:i+1], reply.Header.Values(header), "%s, after a 103: %v", name, hints)
			}
		}
	}
}

func TestRateLimitHeadersOutliveAPanic(t *testing.T) {
	t.Parallel()
	response, p := httptest.NewRecorder(), rig.NewShop(t, windowOverHTTP(10, time.Hour)).Start()
	handler := p.Middleware(rig.AlwaysAcme)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("boom") }))
	assert.PanicsWithValue(t, "boom", func() { handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil)) })
	assert.Equal(t, "9", response.Header().Get("RateLimit-Remaining"))
}

func TestAClientThatHangsUpOnAProxyIsCharged(t *testing.T) {
	t.Parallel()
	for _, midStream := range []bool{false, true} {
		reached := make(chan struct{}, 10)
		web := proxyOf(rig.NewShop(t, budgetOverHTTP(3)).Start(), func(w http.ResponseWriter, r *http.Request) {
			if midStream {
				_ = http.NewResponseController(w).Flush()
			}
			reached <- struct{}{}
			<-r.Context().Done()
		})
		for range 3 {
			ctx, hangUp := context.WithCancel(t.Context())
			answered := rig.Background(t, func() error {
				_, err := web.Client().Do(web.Request(nil).WithContext(ctx)) //nolint:bodyclose // hangUp closes it
				return err
			})
			if rig.Receive(t, reached); midStream {
				require.NoError(t, answered())
			}
			hangUp()
			rig.Receive(t, web.Served)
		}
		assert.Equal(t, http.StatusPaymentRequired, web.Post().Status)
	}
}

func TestOnlyAnAbortIsAHangUpWhileTheContextLives(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		charged int64
	}{
		"an abort": {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, 1},
		"a panic":  {func(http.ResponseWriter, *http.Request) { panic(rig.ErrDatabase) }, 0},
		"a 504":    {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGatewayTimeout) }, 0},
	} {
		p := rig.NewShop(t, budgetOverHTTP(3)).Start()
		rig.SiteOf(p, c.handler).Post()
		assert.Equal(t, rig.ByLimit{"yearly": c.charged}, p.Taken(rig.Acme), name)
	}
}

func TestAHandlerThatStoppedWaitingKeepsItsSlotForALateWrite(t *testing.T) {
	t.Parallel()
	for _, status := range []int{0, 408, 499, 502, 503, 504} {
		s := rig.NewShop(t, rig.Projects(1))
		p := s.Start()
		rig.SiteOf(p, func(w http.ResponseWriter, _ *http.Request) {
			if status == 0 {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(status)
		}).Post()
		assert.ErrorIs(t, p.Create(rig.Acme.Wait(time.Millisecond)), rediscaps.ErrLimitExceeded, status)
	}
}

// socketsOf serves handlers that hijack their connection, hand it on, and return.
func socketsOf(p *rig.Process) (web *rig.Site, sockets chan net.Conn, contexts chan context.Context) {
	sockets, contexts = make(chan net.Conn, 10), make(chan context.Context, 10)
	return rig.SiteOf(p, func(w http.ResponseWriter, r *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(p.Shop.T, err) {
			_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
			sockets <- conn
			contexts <- r.Context()
		}
	}), sockets, contexts
}

func openSockets(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "sockets", Max: limit, Concurrent: true}
}

func TestAHijackedConnectionIsWorkUntilItIsClosed(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, openSockets(2), budgetOverHTTP(100)).Start()
	web, sockets, contexts := socketsOf(p)
	for _, want := range []int{204, 204, 429} {
		require.Equal(t, want, web.Post().Status)
	}
	first := rig.Receive(t, sockets)
	assert.Implements(t, (*interface{ CloseWrite() error })(nil), first)
	require.NoError(t, p.Report(rig.Receive(t, contexts), "yearly", 40))
	require.NoError(t, first.Close())
	require.ErrorIs(t, first.Close(), net.ErrClosed)
	assert.Equal(t, rig.ByLimit{"sockets": 1, "yearly": 41}, p.Taken(rig.Acme))
	require.NoError(t, rig.Receive(t, sockets).Close())
}

func TestAHijackedConnectionThatIsDroppedGivesItsSlotBack(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, openSockets(1)).Start()
	web, sockets, _ := socketsOf(p)
	require.Equal(t, http.StatusNoContent, web.Post().Status)
	rig.Receive(t, sockets)
	rig.Eventually(t, "the slot is free", func() bool {
		runtime.GC()
		return p.MustAvailable(rig.Acme) == 1
	})
}

func TestAHijackedConnectionIsClosedIfItsSlotIsLost(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, openSockets(1)).Start(func(cfg *rediscaps.CountConfig) { cfg.Lease = 3 * time.Second })
	web, sockets, _ := socketsOf(p)
	require.Equal(t, http.StatusNoContent, web.Post().Status)
	p.SetDown(true)
	conn := rig.Receive(t, sockets)
	rig.Eventually(t, "the connection is closed", func() bool { return errors.Is(conn.SetDeadline(time.Time{}), net.ErrClosed) })
}
