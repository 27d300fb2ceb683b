package api

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/server/internal/serve"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const testLimits = `[
	{"namespace": "shop", "name": "requests", "max": 2, "window": "1h", "plans": {"pro": 5}},
	{"namespace": "shop", "name": "logins", "max": 1, "window": "1h", "variables": ["userName"], "conditions": [{"attr": "userName", "op": "has"}]},
	{"namespace": "ai", "name": "streams", "max": 2, "concurrent": true},
	{"namespace": "ai", "name": "monthly", "max": 100, "period": "month", "unit": "tokens"},
	{"namespace": "mail", "name": "sent", "max": 1, "period": "year", "variables": ["list"]},
	{"namespace": "mail", "name": "total", "max": 9, "window": "1h", "global": true},
	{"namespace": "open", "name": "calls", "max": 1, "window": "1h", "fail_open": true},
	{"namespace": "open", "name": "monthly", "max": 1, "period": "month", "fail_open": true}
]`

// replica is one server.
type replica struct {
	*Service
	t       *testing.T
	handler http.Handler
}

func parseLimits(t *testing.T, text string) (limits []rediscaps.Limit) {
	require.NoError(t, json.Unmarshal([]byte(text), &limits))
	return limits
}

func start(t *testing.T, cfg Config) *replica {
	if cfg.Store == nil {
		cfg.Store = onDisk(t)
	}
	s, err := New(t.Context(), cfg)
	require.NoError(t, err)
	require.NoError(t, s.SetLimits(parseLimits(t, testLimits)))
	return &replica{s, t, http.MaxBytesHandler(s.Handler(), serve.MaxBody)}
}

func closeLater(t *testing.T, store *storage.Store, err error) *storage.Store {
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close(context.Background())) })
	return store
}

func onDisk(t *testing.T) *storage.Store {
	store, err := storage.Disk(filepath.Join(t.TempDir(), "data"))
	return closeLater(t, store, err)
}

func startRedis(t *testing.T, args ...string) *redisproc.Server {
	if os.Getenv(redisproc.EnvBinary) == "" {
		t.Skip("set " + redisproc.EnvBinary)
	}
	server, err := redisproc.Start(os.Getenv(redisproc.EnvBinary), args...)
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	return server
}

func onRedis(t *testing.T, server *redisproc.Server) *storage.Store {
	store, err := storage.Redis(t.Context(), "redis://"+server.Addr)
	return closeLater(t, store, err)
}

// onBothStores gives the test two replicas on Redis, and one server twice on disk.
func onBothStores(t *testing.T, test func(t *testing.T, a, b *replica)) {
	t.Parallel()
	t.Run("disk", func(t *testing.T) {
		a := start(t, Config{})
		test(t, a, a)
	})
	t.Run("redis", func(t *testing.T) {
		server := startRedis(t)
		test(t, start(t, Config{Store: onRedis(t, server)}), start(t, Config{Store: onRedis(t, server)}))
	})
}

// send takes a line such as "POST /v1/spend", and headers as names and values.
func (r *replica) send(line, body string, headers ...string) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(line, " ")
	req, w := httptest.NewRequest(method, "http://localhost"+path, strings.NewReader(body)), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		if req.Header.Add(headers[i], headers[i+1]); headers[i] == "Host" {
			req.Host = headers[i+1]
		}
	}
	r.handler.ServeHTTP(w, req)
	return w
}

func (r *replica) want(status int, line, body string, headers ...string) *httptest.ResponseRecorder {
	r.t.Helper()
	w := r.send(line, body, headers...)
	require.Equal(r.t, status, w.Code, "%s %.200s %q: %s", line, body, headers, w.Body)
	return w
}

// acme returns a body for that tenant.
func acme(namespace string, members ...string) string {
	return `{` + strings.Join(append(members, `"tenant": "acme"`, `"namespace": "`+namespace+`"`), ", ") + `}`
}

func bodyOf[T any](t *testing.T, w *httptest.ResponseRecorder) (body T) {
	t.Helper()
	require.NoError(t, json.Unmarshal(w.Body.Bytes(), &body), w.Body)
	return body
}

// counter returns one of acme's counters.
func (r *replica) counter(namespace, limit string) rediscaps.Counter {
	r.t.Helper()
	for _, c := range bodyOf[decision](r.t, r.want(200, "POST /v1/counters", acme(namespace))).Counters {
		if c.Key.Limit == limit {
			return c
		}
	}
	require.FailNow(r.t, "there is no such counter", limit)
	return rediscaps.Counter{}
}

// tokens returns what acme has used and reserved of its budget.
func (r *replica) tokens() [2]int64 {
	r.t.Helper()
	c := r.counter("ai", "monthly")
	return [2]int64{c.Used, c.Reserved}
}

func tokens(n string) string { return `"amounts": {"tokens": ` + n + `}` }
