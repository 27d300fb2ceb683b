// Package recipetest has the checks that every framework's recipe must pass.
package recipetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// TenantHeader names the tenant. A router answers 401 if it is missing.
const TenantHeader = "X-Tenant"

// Router puts a recipe before the route POST /projects, which inserts into the
// table and answers 201, before POST /hangup, which calls [HangUp] and writes
// nothing, before POST /timeout and /504, which fail so, and before other routes that fail.
type Router func(*rediscaps.CountLimiter, *capstest.Table) http.Handler

func newLimiter(rdb *redis.Client, table *capstest.Table) (*rediscaps.CountLimiter, error) {
	return rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 1}},
		Counter: table.Counter,
	})
}

type hangUpKey struct{}

// HangUp ends the request's context, as its client's leaving would. With the
// query "created" it first inserts into the table.
func HangUp(r *http.Request, table *capstest.Table) {
	if r.URL.RawQuery == "created" {
		table.Insert(rediscaps.For(r.Header.Get(TenantHeader)))
	}
	if cancel, ok := r.Context().Value(hangUpKey{}).(context.CancelFunc); ok {
		cancel()
	}
}

func post(h http.Handler, path, tenant string) *httptest.ResponseRecorder {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	ctx = context.WithValue(ctx, hangUpKey{}, cancel)
	req, response := httptest.NewRequestWithContext(ctx, http.MethodPost, path, nil), httptest.NewRecorder()
	req.Header.Set(TenantHeader, tenant)
	h.ServeHTTP(response, req)
	return response
}

// Demo prints the statuses of two creates under a limit of one.
func Demo(router Router) {
	embedded, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	table := capstest.NewTable()
	limiter, err := newLimiter(redis.NewClient(&redis.Options{Addr: embedded.Addr()}), table)
	if err != nil {
		log.Fatal(err)
	}
	defer embedded.Close()
	h := router(limiter, table)
	for range 2 {
		fmt.Println(post(h, "/projects", "acme").Code)
	}
}

// Run checks a recipe. failures has the status of each route that fails.
func Run(t *testing.T, router Router, failures map[string]int) {
	start := func(t *testing.T) (http.Handler, *capstest.Table) {
		table := capstest.NewTable()
		limiter, err := newLimiter(redistest.New(t).Client, table)
		require.NoError(t, err)
		return router(limiter, table), table
	}

	for path, status := range failures {
		t.Run("the slot comes back after "+path, func(t *testing.T) {
			h, _ := start(t)
			failure := post(h, path, "acme")
			assert.Equal(t, status, failure.Code)
			assert.NotContains(t, failure.Body.String(), "about:blank", "the response is the handler's alone")
			assert.Equal(t, http.StatusCreated, post(h, "/projects", "acme").Code)
		})
	}

	for path, next := range map[string]int{"/hangup": http.StatusCreated, "/hangup?created": http.StatusPaymentRequired} {
		t.Run("the table decides after "+path, func(t *testing.T) {
			h, _ := start(t)
			require.Equal(t, http.StatusOK, post(h, path, "acme").Code)
			assert.Equal(t, next, post(h, "/projects", "acme").Code)
		})
	}

	for _, path := range []string{"/timeout", "/504"} {
		t.Run("the slot is kept for a late write after "+path, func(t *testing.T) {
			table := capstest.NewTable()
			limiter, err := newLimiter(redistest.New(t).Client, table)
			require.NoError(t, err)
			post(router(limiter, table), path, "acme")
			_, err = limiter.Reserve(t.Context(), rediscaps.For("acme").Wait(time.Millisecond))
			assert.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		})
	}

	t.Run("a refusal never reaches the handler", func(t *testing.T) {
		h, table := start(t)
		require.Equal(t, http.StatusCreated, post(h, "/projects", "acme").Code)
		refusal := post(h, "/projects", "acme")
		assert.Equal(t, http.StatusPaymentRequired, refusal.Code)
		assert.Equal(t, "application/problem+json", refusal.Header().Get("Content-Type"))
		assert.EqualValues(t, 1, table.Total("acme"))
		assert.Equal(t, 1, table.Calls(), "a success is committed, so the refusal needs no recount")
	})

	t.Run("without a decision nothing is created", func(t *testing.T) {
		h, table := start(t)
		assert.Equal(t, http.StatusUnauthorized, post(h, "/projects", "").Code)
		table.SetError(errors.New("the database is down"))
		assert.Equal(t, http.StatusServiceUnavailable, post(h, "/projects", "acme").Code)
		assert.Zero(t, table.Total("")+table.Total("acme"))
	})
}

// WorkRouter puts a recipe before the route POST /work, which calls work and writes
// nothing. A middleware outside the recipe calls after when the recipe has returned.
type WorkRouter func(limiter *rediscaps.CountLimiter, work http.HandlerFunc, after func(*http.Request)) http.Handler

// RunWork checks that a recipe gives its handler the context of Do.
func RunWork(t *testing.T, router WorkRouter) {
	start := func(t *testing.T, lease time.Duration) (*rediscaps.CountLimiter, *redistest.Redis) {
		server := redistest.New(t)
		limiter, err := rediscaps.NewCountLimiter(server.Client, rediscaps.CountConfig{
			Lease: lease, Timeout: 20 * time.Second,
			Limits: []rediscaps.Limit{
				{Namespace: "shop", Name: "pages", Max: 100, Period: rediscaps.Month},
				{Namespace: "shop", Name: "jobs", Max: 1, Concurrent: true},
			},
		})
		require.NoError(t, err)
		return limiter, server
	}
	stillLive := func(r *http.Request) {
		assert.NoError(t, r.Context().Err(), "outer middleware has its own context back")
	}

	t.Run("the handler can report", func(t *testing.T) {
		limiter, _ := start(t, 0)
		h := router(limiter, func(_ http.ResponseWriter, r *http.Request) {
			assert.NoError(t, limiter.Report(r.Context(), "pages", 42))
		}, stillLive)
		require.Equal(t, http.StatusOK, post(h, "/work", "acme").Code)
		counters, err := limiter.Counters(t.Context(), rediscaps.For("acme"))
		require.NoError(t, err)
		assert.EqualValues(t, 42, counters[0].Used)
	})

	for name, work := range map[string]http.HandlerFunc{
		"a hang-up": func(_ http.ResponseWriter, r *http.Request) { HangUp(r, nil) },
		"an abort":  func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		t.Run(name+" is charged", func(t *testing.T) {
			limiter, _ := start(t, 0)
			func() {
				defer func() { assert.Equal(t, name == "an abort", recover() != nil) }()
				post(router(limiter, work, func(*http.Request) {}), "/work", "acme")
			}()
			counters, err := limiter.Counters(t.Context(), rediscaps.For("acme"))
			require.NoError(t, err)
			assert.EqualValues(t, 1, counters[0].Used)
		})
	}

	t.Run("a hijacked connection holds its slot until it is closed", func(t *testing.T) {
		limiter, _ := start(t, 0)
		sockets, ended := make(chan net.Conn, 1), make(chan struct{}, 1)
		web := httptest.NewServer(router(limiter, func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			assert.NoError(t, err)
			_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
			sockets <- conn
		}, func(*http.Request) { ended <- struct{}{} }))
		defer web.Close()
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, web.URL+"/work", nil)
		require.NoError(t, err)
		req.Header.Set(TenantHeader, "acme")
		response, err := web.Client().Do(req)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())

		another := func(wait time.Duration) error {
			return limiter.Do(t.Context(), rediscaps.For("acme").Wait(wait), func(context.Context) error { return nil })
		}
		assert.ErrorIs(t, another(300*time.Millisecond), rediscaps.ErrLimitExceeded)
		require.NoError(t, (<-sockets).Close())
		<-ended
		assert.NoError(t, another(0))
	})

	t.Run("a lost slot cancels the handler, and is a 503", func(t *testing.T) {
		limiter, server := start(t, 2*time.Second)
		h := router(limiter, func(_ http.ResponseWriter, r *http.Request) {
			server.SetDown(true)
			select {
			case <-r.Context().Done():
			case <-time.After(20 * time.Second):
			}
			assert.ErrorIs(t, context.Cause(r.Context()), rediscaps.ErrLeaseLost)
		}, stillLive)
		assert.Equal(t, http.StatusServiceUnavailable, post(h, "/work", "acme").Code)
	})

	t.Run("the server can remove an upload's files", func(t *testing.T) {
		limiter, _ := start(t, 0)
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		require.NoError(t, errors.Join(form.WriteField("name", "report"), form.Close()))
		req := httptest.NewRequest(http.MethodPost, "/work", &body)
		req.Header.Set(TenantHeader, "acme")
		req.Header.Set("Content-Type", form.FormDataContentType())
		router(limiter, func(_ http.ResponseWriter, r *http.Request) { assert.NoError(t, r.ParseMultipartForm(0)) }, stillLive).ServeHTTP(httptest.NewRecorder(), req) //nolint:gosec // the test's own small form
		assert.NotNil(t, req.MultipartForm)
	})
}
