package main

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	patience, tick = 30 * time.Second, 20 * time.Millisecond

	// asCommand makes the test's binary the command.
	asCommand = "REDISCAPS_TEST_AS_COMMAND"

	testLimits = `
- {namespace: shop, name: requests, max: 2, window: 1h, plans: {pro: 5000}}
- {namespace: shop, name: logins, max: 1, window: 1h, variables: [user], conditions: [{attr: user, op: has}]}
- {namespace: ai, name: monthly, max: 5000, period: month, unit: tokens}
`
)

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// server is a process of rediscaps serve.
type server struct {
	t          *testing.T
	process    *exec.Cmd
	dir        string
	http, grpc string
	token      string
}

func write(t *testing.T, dir, name, text string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func startServer(t *testing.T, token string) *server {
	s := &server{t: t, dir: t.TempDir(), token: token}
	write(t, s.dir, "limits.yaml", testLimits)
	s.start()
	return s
}

func (s *server) start() {
	binary, err := os.Executable()
	require.NoError(s.t, err)
	s.process = exec.Command(binary, "--listen", "127.0.0.1:0", "serve", "limits.yaml")
	s.process.Dir, s.process.Env = s.dir, []string{asCommand + "=1", "REDISCAPS_GRPC_LISTEN=127.0.0.1:0", "REDISCAPS_TOKEN=" + s.token}
	out, err := s.process.StdoutPipe()
	require.NoError(s.t, err)
	background(s.t, s.process)
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(s.t, err)
	addresses := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindAllString(line, -1)
	require.Len(s.t, addresses, 2, line)
	s.http, s.grpc = addresses[0], addresses[1]
}

// background starts a process that ends with the test.
func background(t *testing.T, process *exec.Cmd) {
	process.Stderr = t.Output()
	require.NoError(t, process.Start())
	t.Cleanup(func() { _, _ = process.Process.Kill(), process.Wait() })
}

func (s *server) post(verb, body string) int {
	req, err := http.NewRequest(http.MethodPost, "http://"+s.http+"/v1/"+verb, strings.NewReader(body))
	require.NoError(s.t, err)
	req.Header.Set("Authorization", "Bearer "+s.token)
	status, _, _ := fetch(s.t, req)
	return status
}

func fetch(t *testing.T, req *http.Request) (status int, _ http.Header, body string) {
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	data, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	return resp.StatusCode, resp.Header, string(data)
}

// command returns a command's exit status, and what it has printed.
func command(t *testing.T, env map[string]string, args ...string) (int, string) {
	var out strings.Builder
	status := run(t.Context(), args, func(name string) string { return env[name] }, &out, &out)
	return status, out.String()
}

func (s *server) run(args ...string) string {
	s.t.Helper()
	status, out := command(s.t, map[string]string{"REDISCAPS_SERVER": s.http, "REDISCAPS_TOKEN": s.token}, args...)
	require.Zero(s.t, status, out)
	return out
}

func TestAllThatWasAnsweredOutlivesAKill(t *testing.T) {
	t.Parallel()
	s := startServer(t, "")
	s.run("plan", "shop", "acme", "pro")
	s.run("credit", "ai", "acme", "monthly", "700", "--id", "order-1")
	require.Equal(t, 200, s.post("spend", `{"namespace": "shop", "tenant": "acme", "amount": 7}`))
	require.Equal(t, 200, s.post("reserve", `{"namespace": "ai", "tenant": "acme", "id": "job", "amounts": {"tokens": 40}}`))
	require.NoError(t, s.process.Process.Kill())
	require.Error(t, s.process.Wait())

	s.start()
	assert.Contains(t, s.run("usage", "shop", "acme"), "7 of 5,000")
	assert.Contains(t, s.run("usage", "ai", "acme"), "0 + 40 reserved of 5,700")
	require.Equal(t, 200, s.post("commit", `{"namespace": "ai", "tenant": "acme", "id": "job"}`))
	assert.FileExists(t, filepath.Join(s.dir, "rediscaps.db"))

	require.NoError(t, s.process.Process.Signal(syscall.SIGTERM))
	require.NoError(t, s.process.Wait())
}

func TestTheFileIsWatched(t *testing.T) {
	t.Parallel()
	s := startServer(t, "")
	require.Equal(t, 200, s.post("spend", `{"namespace": "shop", "tenant": "acme"}`))
	write(t, s.dir, "limits.yaml", "[{namespace: shop, name: requests, max: 9, window: 1h}, {namespace: new, name: calls, max: 1, window: 1h}]")
	require.Eventually(t, func() bool { return s.post("spend", `{"namespace": "new", "tenant": "acme"}`) == 200 }, patience, tick)
	assert.Contains(t, s.run("usage", "shop", "acme"), "1 of 9")
	assert.Equal(t, 404, s.post("counters", `{"namespace": "ai", "tenant": "acme"}`))
}

func TestUsageSaysWhyATenantIsRefused(t *testing.T) {
	t.Parallel()
	s := startServer(t, "secret")
	assert.Contains(t, s.run("usage", "shop", "acme"), "No counter is full")
	s.run("plan", "shop", "acme", "pro")
	require.Equal(t, 200, s.post("spend", `{"namespace": "shop", "tenant": "acme", "attributes": {"user": "ann"}}`))
	assert.Regexp(t, `^acme in shop is on the plan pro.
REFUSED by logins user=ann: 1 of 1 used, for another \w+.

LIMIT +USED +LEFT +RESETS +MAX FROM
requests +\[#\.{19}\] +1 of 5,000 +4,999 +in \w+ +plan pro: 5,000 per 1h
logins user=ann +\[#{20}\] +1 of 1 +0 +in \w+ +default: 1 per 1h
$`, s.run("usage", "shop", "acme"))
	assert.Regexp(t, `^TENANT.*\nacme +logins user=ann .*\n$`, s.run("top", "-n", "1", "shop"))

	s.run("reset", "shop", "acme", "logins", "user=ann")
	s.run("max", "shop", "acme", "requests", "0")
	assert.Regexp(t, `pro.\nREFUSED by requests: its max is 0.\n\n.*\n.*exception: 0 per 1h`, s.run("usage", "shop", "acme"))
	assert.JSONEq(t, `{"plan": "pro"}`, s.run("--json", "max", "shop", "acme", "requests", "none"))

	s.run("credit", "ai", "acme", "monthly", "700", "--id", "order-1", "--expires", "2999-01-01")
	assert.Regexp(t, `(?s)0 of 5,700.*5,000 tokens per month \+ 700 of credits.*order-1 +monthly +700 .* 2999-01-01`, s.run("usage", "ai", "acme"))
	assert.NotContains(t, s.run("credit", "ai", "acme", "--revoke", "order-1"), "order-1")
	status, out := command(t, map[string]string{"REDISCAPS_TOKEN": s.token}, "--server", s.http, "credit", "ai", "acme", "--revoke", "order-2")
	assert.Equal(t, 1, status)
	assert.Contains(t, out, "acme has no credit order-2 in ai")
	s.run("purge", "shop", "acme")
	assert.Contains(t, s.run("plan", "shop", "acme"), "on no plan")
}

func TestATenantsTextStaysText(t *testing.T) {
	t.Parallel()
	s := startServer(t, "")
	for _, tenant := range []string{"a\x1b[2J\r\nb\t\u202e\u009b\x7f", "..", "/", "a/b?c#d%2F", `"},{`, "<script>"} {
		body, err := json.Marshal(members{"namespace": "shop", "tenant": tenant, "attributes": members{"user": tenant}})
		require.NoError(t, err)
		out := s.run("plan", "shop", tenant, "pro")
		require.Equal(t, 200, s.post("spend", string(body)))
		usage := s.run("usage", "shop", tenant)
		assert.Contains(t, usage, "1 of 5,000")
		asJSON := s.run("usage", "shop", tenant, "--json")
		assert.True(t, json.Valid([]byte(asJSON)))
		_, failure := command(t, nil, "--server", s.http, "plan", "shop", "acme", tenant)
		assert.Regexp(t, `^[ -~\n]*$`, out+usage+asJSON+failure+s.run("top", "shop")+s.run("purge", "shop", tenant))
	}
}

func TestAMistakeOnTheCommandLineIsNamed(t *testing.T) {
	t.Parallel()
	s, dir := startServer(t, "secret"), t.TempDir()
	good, bad := write(t, dir, "good.yaml", testLimits), write(t, dir, "bad.yaml", testLimits+"- {namespace: ai, name: x, max: 1, windo: 1s}")
	capped := write(t, dir, "cap.yaml", "[{namespace: shop, name: projects, max: 3}]")
	env := map[string]string{"REDISCAPS_SERVER": s.http, "REDISCAPS_DATA": filepath.Join(dir, "data"), "REDISCAPS_LISTEN": "127.0.0.1:0"}
	for _, c := range []struct {
		status     int
		line, says string
	}{
		{0, "check " + good, "2 per 1h, 5,000 on the plan pro"},
		{0, "check " + capped, "needs --callback"},
		{0, "serve --help", "REDISCAPS_GRPC_LISTEN"},
		{1, "check " + bad, "bad.yaml:5: "},
		{1, "serve " + bad, "bad.yaml:5: "},
		{1, "serve " + capped, "--callback"},
		{1, "serve " + good + " --callback example", "http://"},
		{1, "serve " + good + " --listen :0", "REDISCAPS_TOKEN"},
		{1, "serve " + good + " --grpc-listen 0.0.0.0:0", "REDISCAPS_TOKEN"},
		{1, "serve " + good + " --listen 8080", "HOST:PORT"},
		{1, "serve " + good + " --listen " + s.http, "in use"},
		{1, "serve " + good + " --data x --redis y", "not both"},
		{1, "usage shop acme", "REDISCAPS_TOKEN"},
		{1, "max shop acme requests lots", "whole number"},
		{1, "credit ai acme monthly 1 --expires soon", "2027-01-31"},
		{2, "usage shop", "usage NAMESPACE TENANT"},
		{2, "usge shop acme", "\tusage"},
		{2, "top shop --redis x", "--redis"},
	} {
		status, out := command(t, env, strings.Fields(c.line)...)
		assert.Equal(t, c.status, status, c.line)
		assert.Contains(t, out, c.says, c.line)
	}
}
