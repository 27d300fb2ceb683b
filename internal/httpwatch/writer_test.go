package httpwatch_test

import (
	"bufio"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/rig"
)

// behindBothMiddlewares passes the handler's writer through each of the two.
func behindBothMiddlewares(t *testing.T, handler http.HandlerFunc) (*rig.Process, http.Handler) {
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	return p, p.Middleware(rig.AlwaysAcme)(rig.StartSizes(s.Server, nil, rig.UploadLimit(100)).Middleware(rig.AlwaysAcme)(handler))
}

func TestFlushReachesTheClientThroughMiddleware(t *testing.T) {
	t.Parallel()
	rest := rig.NewGate(t)
	p, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "first\n")
		if flusher, ok := w.(http.Flusher); ok {
			flusher.Flush()
		}
		rest.Pass()
	})
	web := rig.NewSite(t, handler)
	defer rest.Open()
	web.Client().Timeout = rig.Patience
	response, err := web.Client().Do(web.Request(strings.NewReader("x")))
	require.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	line, err := bufio.NewReader(response.Body).ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, "first\n", line)

	rest.Open()
	rig.Receive(t, web.Served)
	rig.AssertEndedOverHTTP(p, true)
}

func TestAHijackedConnectionCountsAsSuccess(t *testing.T) {
	t.Parallel()
	p, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		hijacker, ok := w.(http.Hijacker)
		if !assert.True(t, ok) {
			return
		}
		if conn, _, err := hijacker.Hijack(); assert.NoError(t, err) {
			_, _ = io.WriteString(conn, "HTTP/1.1 202 Accepted\r\n\r\nby hand")
			_ = conn.Close()
		}
	})
	reply := rig.NewSite(t, handler).Upload("x")
	assert.Equal(t, http.StatusAccepted, reply.Status)
	assert.Equal(t, "by hand", reply.Body)
	rig.AssertEndedOverHTTP(p, true)
}

func TestResponseControllerWorksThroughMiddleware(t *testing.T) {
	t.Parallel()
	_, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		assert.NoError(t, control.SetReadDeadline(time.Now().Add(time.Hour)))
		assert.NoError(t, control.SetWriteDeadline(time.Now().Add(time.Hour)))
		assert.NoError(t, control.EnableFullDuplex())
		assert.NoError(t, control.Flush())
		_, _ = io.Copy(w, r.Body)
	})
	assert.Equal(t, "echo", rig.NewSite(t, handler).Stream("echo").Body)
}

func TestWhatSendsNothingLeavesTheStatusOpen(t *testing.T) {
	t.Parallel()
	p, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, _ *http.Request) {
		control := http.NewResponseController(w)
		assert.ErrorIs(t, control.Flush(), http.ErrNotSupported)
		_, _, err := control.Hijack()
		assert.ErrorIs(t, err, http.ErrNotSupported)
		_, err = io.Copy(w, iotest.ErrReader(rig.ErrDatabase))
		assert.ErrorIs(t, err, rig.ErrDatabase)
		w.WriteHeader(http.StatusBadGateway)
	})
	// TimeoutHandler's writer can neither flush nor hijack.
	reply := rig.NewSite(t, http.TimeoutHandler(handler, time.Hour, "")).Upload("x")
	assert.Equal(t, http.StatusBadGateway, reply.Status)
	rig.AssertEndedOverHTTP(p, false)
}

func TestMaxBytesReaderStillClosesTheConnection(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusBadRequest, http.StatusRequestEntityTooLarge} {
		_, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.ReadAll(http.MaxBytesReader(w, r.Body, 3))
			w.WriteHeader(status)
		})
		// A server that kept the connection would wait for the other 45 bytes.
		assert.Contains(t, rig.NewSite(t, handler).FirstLine("Content-Length: 50\r\n\r\n12345"), http.StatusText(status))
	}
}

func TestOtherFailuresKeepTheConnection(t *testing.T) {
	t.Parallel()
	for _, read := range []int64{0, 100} {
		_, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(io.Discard, r.Body, read)
			w.WriteHeader(http.StatusConflict)
		})
		web := rig.NewSite(t, handler)
		response, err := web.Client().Do(web.Request(strings.NewReader("12345")))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.False(t, response.Close)
		rig.Receive(t, web.Served)
	}
}

func TestCloseNotifyTellsOfAHangUp(t *testing.T) {
	t.Parallel()
	for _, hidden := range []bool{false, true} {
		var web *rig.Site
		_, handler := behindBothMiddlewares(t, func(w http.ResponseWriter, _ *http.Request) {
			if notifier, ok := w.(interface{ CloseNotify() <-chan bool }); assert.True(t, ok) {
				gone := notifier.CloseNotify()
				web.CloseClientConnections()
				assert.True(t, <-gone)
			}
		})
		web = rig.NewSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if hidden {
				w = struct{ http.ResponseWriter }{w}
			}
			handler.ServeHTTP(w, r)
		}))
		assert.Zero(t, web.Post().Status)
	}
}

func TestOuterMiddlewareSeesTheRouteAndTheForm(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{owner}/{path...}", func(_ http.ResponseWriter, r *http.Request) { assert.NoError(t, r.ParseForm()) })
	_, handler := behindBothMiddlewares(t, mux.ServeHTTP)
	r := httptest.NewRequest(http.MethodPost, "/ann/a/b", strings.NewReader("title=plan"))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	handler.ServeHTTP(httptest.NewRecorder(), r)
	assert.Equal(t, []string{"POST /{owner}/{path...}", "ann", "a/b", "plan"},
		[]string{r.Pattern, r.PathValue("owner"), r.PathValue("path"), r.PostForm.Get("title")})
}
