package main

import (
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/examples/saas/internal/dbtest"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// fixture is the service on a real database and a Redis of its own, with the
// tenant acme on the free plan.
type fixture struct {
	client
	db     database
	redis  *redistest.Redis
	limits string // a copy of limits.yaml
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	db, err := openDatabase(t.Context(), dbtest.NewSource(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	f := &fixture{db: db, redis: redistest.New(t), limits: filepath.Join(t.TempDir(), "limits.yaml")}
	text, err := os.ReadFile("limits.yaml")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(f.limits, text, 0o600))
	f.client = f.startInstance(t)
	f.setPlan("free")
	return f
}

// startInstance starts a server with limiters of its own, as another process has.
func (f *fixture) startInstance(t *testing.T) client {
	t.Helper()
	handler, err := newService(t.Context(), f.limits, f.db, f.redis.Client, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return client{t: t, url: server.URL}
}

func (f *fixture) editLimits(from, to string) {
	f.t.Helper()
	text, err := os.ReadFile(f.limits)
	require.NoError(f.t, err)
	require.Contains(f.t, string(text), from)
	require.NoError(f.t, os.WriteFile(f.limits, []byte(strings.Replace(string(text), from, to, 1)), 0o600))
}

func (f *fixture) exec(statement string, args ...any) {
	f.t.Helper()
	_, err := f.db.ExecContext(f.t.Context(), statement, args...)
	require.NoError(f.t, err)
}

func (f *fixture) rows(table string) (n int) {
	f.t.Helper()
	require.NoError(f.t, f.db.QueryRowContext(f.t.Context(), "SELECT count(*) FROM "+table).Scan(&n))
	return n
}

type client struct {
	t   *testing.T
	url string
}

// send makes a request such as "GET /metrics". It is safe in any goroutine.
func (c client) send(request string, body io.Reader) (status int, reply string) {
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, body)
	if !assert.NoError(c.t, err) {
		return 0, ""
	}
	response, err := http.DefaultClient.Do(req)
	if !assert.NoError(c.t, err) {
		return 0, ""
	}
	defer func() { _ = response.Body.Close() }()
	content, err := io.ReadAll(response.Body)
	assert.NoError(c.t, err)
	return response.StatusCode, string(content)
}

func (c client) expect(want int, request, body string) string {
	c.t.Helper()
	status, reply := c.send(request, strings.NewReader(body))
	require.Equal(c.t, want, status, "%s: %s", request, reply)
	return reply
}

// create posts to a collection, and returns the path of the new entity.
func (c client) create(collection, body string) string {
	c.t.Helper()
	var created struct{ ID string }
	require.NoError(c.t, json.Unmarshal([]byte(c.expect(http.StatusCreated, "POST "+collection, body)), &created))
	return collection + "/" + created.ID
}

// fill creates n entities, and expects a refusal of the next.
func (c client) fill(collection, body string, n int) (last string) {
	c.t.Helper()
	for range n {
		last = c.create(collection, body)
	}
	c.expect(http.StatusPaymentRequired, "POST "+collection, body)
	return last
}

func (c client) setPlan(plan string) {
	c.t.Helper()
	c.expect(http.StatusOK, "PUT /tenants/acme", `{"plan": "`+plan+`"}`)
}

// race sends a request 20 times at once to each instance, and counts the statuses.
func race(request, body string, instances ...client) map[int]int {
	var mu sync.Mutex
	var calls sync.WaitGroup
	statuses := map[int]int{}
	for i := range 20 * len(instances) {
		calls.Go(func() {
			status, _ := instances[i%len(instances)].send(request, strings.NewReader(body))
			mu.Lock()
			defer mu.Unlock()
			statuses[status]++
		})
	}
	calls.Wait()
	return statuses
}
