package serve_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/server/internal/serve"
)

// start returns the server's address, and a function that stops it and gives Run's error.
func start(t *testing.T, cfg serve.Config) (addr string, stop func() error) {
	cfg.HTTPAddr, cfg.GRPCAddr, cfg.GRPC = "127.0.0.1:0", "127.0.0.1:0", serve.NewGRPC()
	server, err := serve.Listen(cfg)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- server.Run(ctx) }()
	return server.HTTPAddr(), func() error { cancel(); return <-ended }
}

func post(addr, body string) int {
	response, err := http.Post("http://"+addr, "text/plain", strings.NewReader(body))
	if err != nil {
		return 0
	}
	_ = response.Body.Close()
	return response.StatusCode
}

func TestAStopLetsRequestsEndAndThenDrains(t *testing.T) {
	steps, release := make(chan string, 3), make(chan bool)
	addr, stop := start(t, serve.Config{
		HTTP:  http.HandlerFunc(func(http.ResponseWriter, *http.Request) { steps <- "began"; <-release; steps <- "ended" }),
		Drain: func(ctx context.Context) error { steps <- "drained"; return ctx.Err() },
	})
	status, stopped := make(chan int), make(chan error)
	go func() { status <- post(addr, "") }()
	require.Equal(t, "began", <-steps)
	go func() { stopped <- stop() }()
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", addr)
		return err != nil || conn.Close() != nil
	}, 10*time.Second, time.Millisecond)

	close(release)
	assert.Equal(t, http.StatusOK, <-status)
	require.NoError(t, <-stopped)
	assert.Equal(t, []string{"ended", "drained"}, []string{<-steps, <-steps})
}

func TestARequestThatOutlastsTheGraceIsCancelled(t *testing.T) {
	steps := make(chan string)
	addr, stop := start(t, serve.Config{Grace: time.Millisecond, HTTP: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		steps <- "began"
		<-r.Context().Done()
		steps <- "cancelled"
	})})
	go post(addr, "")
	<-steps
	require.NoError(t, stop())
	assert.Equal(t, "cancelled", <-steps)
}

func TestBodiesAreBounded(t *testing.T) {
	addr, stop := start(t, serve.Config{HTTP: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(r.Body); err != nil {
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		}
	})})
	assert.Equal(t, http.StatusOK, post(addr, strings.Repeat("x", serve.MaxBody)))
	assert.Equal(t, http.StatusRequestEntityTooLarge, post(addr, strings.Repeat("x", serve.MaxBody+1)))
	require.NoError(t, stop())
}

func TestATakenGRPCPortIsAnError(t *testing.T) {
	taken, stop := start(t, serve.Config{HTTP: http.NotFoundHandler()})
	_, err := serve.Listen(serve.Config{HTTPAddr: "127.0.0.1:0", GRPCAddr: taken, GRPC: serve.NewGRPC()})
	require.ErrorContains(t, err, "cannot serve gRPC")
	require.NoError(t, stop())
}

func TestReadyFollowsItsCheck(t *testing.T) {
	for status, err := range map[int]error{200: nil, 503: errors.New("down")} {
		w := httptest.NewRecorder()
		serve.Ready(func(context.Context) error { return err })(w, httptest.NewRequest(http.MethodGet, "/", nil))
		assert.Equal(t, status, w.Code)
	}
}
