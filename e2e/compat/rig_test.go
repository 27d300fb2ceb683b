package compat_test

import (
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/e2e/compat/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

const none = worker.None(false)

// pair is a worker of each release, on a real server of their own.
type pair struct {
	*redistest.Redis
	t             *testing.T
	first, second *process
}

// bothWays runs test twice, so that each release plays each part.
func bothWays(t *testing.T, test func(*testing.T, *pair)) {
	needsServer(t)
	for first, second := range map[release]release{released: today, today: released} {
		t.Run(string(first)+" first", func(t *testing.T) {
			t.Parallel()
			test(t, newPair(t, first, second))
		})
	}
}

func newPair(t *testing.T, first, second release) *pair {
	p := &pair{Redis: redistest.New(t), t: t}
	p.set(worker.RowsKey, 0)
	p.first, p.second = startWorker(t, first, p.Addr), startWorker(t, second, p.Addr)
	return p
}

func (p *pair) both() []*process { return []*process{p.first, p.second} }

func (p *pair) set(key string, n int) {
	p.t.Helper()
	require.NoError(p.t, p.Client.Set(p.t.Context(), key, n, 0).Err())
}

// paused begins a call, and returns once its Counter or loader has read the
// source of truth. The function that it returns lets the call finish.
func paused[Reply any](p *pair, w *process, method string, arg any) (resume func() Reply) {
	p.t.Helper()
	p.set(worker.PauseKey, 1)
	wait := begin[Reply](w, method, arg)
	require.NoError(p.t, p.Client.BLPop(p.t.Context(), worker.Patience, worker.PausedKey).Err(), "no callback ran")
	return func() Reply {
		p.t.Helper()
		require.NoError(p.t, p.Client.RPush(p.t.Context(), worker.ResumeKey, 1).Err())
		return wait()
	}
}

// process is a running worker.
type process struct {
	*child.Process
	t       *testing.T
	release release
	rpc     *rpc.Client
}

func startWorker(t *testing.T, r release, addr string) *process {
	cmd := exec.Command(r.binary(), addr)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	running, err := child.Start(cmd)
	require.NoError(t, err)
	t.Cleanup(running.Kill)
	return &process{Process: running, t: t, release: r, rpc: rpc.NewClient(struct {
		io.Reader
		io.WriteCloser
	}{stdout, stdin})}
}

// begin calls a method of worker.Worker, and returns a function that waits for
// its reply.
func begin[Reply any](w *process, method string, arg any) (wait func() Reply) {
	var reply Reply
	call := w.rpc.Go("Worker."+method, arg, &reply, nil)
	return func() Reply {
		w.t.Helper()
		select {
		case <-call.Done:
			require.NoError(w.t, call.Error, "%s: %s", w.release, method)
		case <-time.After(worker.Patience):
			require.FailNow(w.t, "no reply", "%s: %s", w.release, method)
		}
		return reply
	}
}

// do calls a method that has no reply.
func (w *process) do(method string, arg any) {
	w.t.Helper()
	begin[worker.None](w, method, arg)()
}
