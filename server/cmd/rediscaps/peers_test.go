package main

import (
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const checkout = "../../.."

func need(t *testing.T, program string) {
	if _, err := exec.LookPath(program); err != nil {
		t.Skipf("%s is not on the PATH", program)
	}
	t.Parallel()
}

func read(t *testing.T, path string) string {
	data, err := os.ReadFile(filepath.Join(checkout, path))
	require.NoError(t, err)
	return string(data)
}

// sample returns a file of examples/, which the manual must show whole.
func sample(t *testing.T, name string, replacements ...string) string {
	text := read(t, "server/examples/"+name)
	assert.True(t, strings.Contains(read(t, "docs/server.md"), text), "docs/server.md does not show %s as it is", name)
	return strings.NewReplacer(replacements...).Replace(text)
}

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return listener.Addr().String()
}

// testProxy checks a proxy with the sample of that name. command is given the sample's path and the proxy's address.
func testProxy(t *testing.T, name string, command func(config, address string) *exec.Cmd) {
	s, address := startServer(t, "secret"), freeAddress(t)
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, "from the backend", r.Header.Get("X-Rediscaps-Token"))
	}))
	defer backend.Close()
	hash := sha1.Sum([]byte("password"))
	write(t, s.dir, "users.htpasswd", "acme:{SHA}"+base64.StdEncoding.EncodeToString(hash[:])+"\n")
	proxy := command(write(t, s.dir, name, sample(t, name,
		"127.0.0.1:8000", address, "127.0.0.1:8080", s.http, "http://127.0.0.1:3000", backend.URL, "TOKEN", s.token)), address)
	proxy.Dir, proxy.Stdout = s.dir, t.Output()
	background(t, proxy)
	require.Eventually(t, func() bool {
		resp, err := http.Get("http://" + address)
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusUnauthorized
	}, patience, tick)

	send := func(password string) (int, http.Header, string) {
		req, err := http.NewRequest(http.MethodPost, "http://"+address+"/orders?deny=418", strings.NewReader("an order"))
		require.NoError(t, err)
		req.Header = http.Header{"X-Tenant": {"other", "another"}, "X-Attr-User": {"ann"}, "X-Rediscaps-Token": {"wrong"}, "Origin": {"https://example.com"}}
		req.SetBasicAuth("acme", password)
		return fetch(t, req)
	}
	status, _, _ := send("wrong")
	assert.Equal(t, 401, status)
	for range 2 {
		status, _, body := send("password")
		assert.Equal(t, 200, status)
		assert.Regexp(t, "^from the backend(wrong)?$", body, "the token must not reach it")
	}
	status, header, _ := send("password")
	assert.Equal(t, 429, status)
	assert.Regexp(t, `^3\d{3}$`, header.Get("Retry-After"))
	assert.Regexp(t, `^TENANT.*\nacme +requests .* 2 of 2 .*\n$`, s.run("top", "shop"), "the client's own headers must count for nothing")
}

func TestNginxPassesOnARefusal(t *testing.T) {
	need(t, "nginx")
	testProxy(t, "nginx.conf", func(config, _ string) *exec.Cmd {
		dir, temporary := filepath.Dir(config), ""
		for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
			temporary += kind + "_temp_path " + kind + "; "
		}
		whole := "daemon off; master_process off; pid pid; events {} http { access_log off; " + temporary + "include nginx.conf; }"
		return exec.Command("nginx", "-e", "stderr", "-p", dir, "-c", write(t, dir, "main.conf", whole))
	})
}

func TestTraefikPassesOnARefusal(t *testing.T) {
	need(t, "traefik")
	testProxy(t, "traefik-routes.yaml", func(config, address string) *exec.Cmd {
		return exec.Command("traefik", "--entryPoints.web.address="+address, "--providers.file.filename="+config,
			"--global.checkNewVersion=false", "--global.sendAnonymousUsage=false")
	})
}

func TestGrpcurlAsksAsEnvoyWould(t *testing.T) {
	need(t, "grpcurl")
	s := startServer(t, "secret")
	ask := func(token string) string {
		out, _ := exec.Command("grpcurl", "-plaintext", "-H", "authorization: Bearer "+token, "-d",
			`{"domain": "shop", "hits_addend": 2, "descriptors": [{"entries": [{"key": "tenant", "value": "acme"}]}]}`,
			s.grpc, "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit").CombinedOutput()
		return string(out)
	}
	assert.Contains(t, ask("wrong"), "Unauthenticated")
	assert.Contains(t, ask("secret"), `"OK"`)
	assert.Regexp(t, `(?s)OVER_LIMIT.*Retry-After`, ask("secret"))
}

func TestEnvoysClientNeedsTheToken(t *testing.T) {
	t.Parallel()
	s := startServer(t, "secret")
	conn, err := grpc.NewClient(s.grpc, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer func() { assert.NoError(t, conn.Close()) }()
	client, in := rlsv3.NewRateLimitServiceClient(conn), &rlsv3.RateLimitRequest{
		Domain: "shop", HitsAddend: 2,
		Descriptors: []*commonv3.RateLimitDescriptor{{Entries: []*commonv3.RateLimitDescriptor_Entry{{Key: "tenant", Value: "acme"}}}},
	}
	_, err = client.ShouldRateLimit(t.Context(), in)
	assert.Equal(t, codes.Unauthenticated, status.Code(err))
	for _, want := range []rlsv3.RateLimitResponse_Code{rlsv3.RateLimitResponse_OK, rlsv3.RateLimitResponse_OVER_LIMIT} {
		out, err := client.ShouldRateLimit(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer secret"), in)
		require.NoError(t, err)
		assert.Equal(t, want, out.GetOverallCode())
	}
}

func TestPythonReservesAndCommits(t *testing.T) {
	need(t, "python3")
	s := startServer(t, "")
	out, err := exec.Command("python3", "-c", sample(t, "reserve.py", "127.0.0.1:8080", s.http)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, s.run("usage", "ai", "acme"), " 1,234 of 5,000")
}

// Only the port differs from what a reader types.
func TestTheREADMEsCommandsWork(t *testing.T) {
	need(t, "curl")
	block := regexp.MustCompile("(?s)```sh\n([^`]*rediscaps serve[^`]*)```").FindStringSubmatch(read(t, "README.md"))
	require.NotNil(t, block)
	clone, address := t.TempDir(), freeAddress(t)
	module, err := filepath.Abs(filepath.Join(checkout, "server"))
	require.NoError(t, err)
	require.NoError(t, os.Symlink(module, filepath.Join(clone, "server")))

	shell := exec.Command("bash", "-ec", "trap 'kill $(jobs -p); wait' EXIT\n"+strings.ReplaceAll(block[1], "127.0.0.1:8080", address))
	shell.Dir = clone
	shell.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "REDISCAPS_") }),
		"REDISCAPS_LISTEN="+address, "REDISCAPS_SERVER="+address)
	out, err := shell.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Regexp(t, `(?s)"used":1,.*1 of 600 .*plan pro`, string(out))
}
