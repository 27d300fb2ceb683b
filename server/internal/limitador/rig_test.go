package limitador

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/server/internal/limitador/kuadrant"
	"github.com/rediscaps/rediscaps/server/internal/rls"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

// asServer makes the test binary the command.
const asServer = "LIMITADOR_TEST_AS_SERVER"

func TestMain(m *testing.M) {
	if os.Getenv(asServer) != "" {
		ctx, stop := context.WithCancel(context.Background())
		go func() { // It must not outlive the test.
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
		os.Exit(Main(ctx, os.Args[1:], noVariables, os.Stdout, os.Stderr))
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	storage.LogRedisTo(slog.Default())
	os.Exit(m.Run())
}

func noVariables(string) string { return "" }

var onLoopback = []string{"-b", "127.0.0.1", "-p", "0", "-B", "127.0.0.1", "-P", "0"}

const (
	granted   = rlsv3.RateLimitResponse_OK
	overLimit = rlsv3.RateLimitResponse_OVER_LIMIT
)

// shop allows 100 calls an hour in all, and each user 5 posts a minute.
const shop = `
- {namespace: shop, seconds: 3600, max_value: 100, conditions: [], variables: []}
- namespace: shop
  name: posts
  seconds: 60
  max_value: 5
  conditions: ["descriptors[0].method == 'POST'"]
  variables: ["descriptors[0].user"]
`

// running is a server and its clients.
type running struct {
	t                        testing.TB
	file, httpAddr, grpcAddr string
	conn                     *grpc.ClientConn
	stop                     func()
}

func writeTemp(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "limits.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// start runs a server in this process. args follow the file on its command line.
func start(t testing.TB, limits string, args ...string) *running {
	return startOn(t, writeTemp(t, limits), args...)
}

func startOn(t testing.TB, file string, args ...string) *running {
	o, err := parseOptions(append(append([]string{file}, onLoopback...), args...), noVariables)
	require.NoError(t, err)
	a, err := listen(t.Context(), o)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- a.run(ctx) }()
	s := connect(t, a.server.HTTPAddr(), a.server.GRPCAddr())
	s.file, s.stop = file, sync.OnceFunc(func() { cancel(); require.NoError(t, <-ended) })
	t.Cleanup(s.stop)
	return s
}

func connect(t testing.TB, httpAddr, grpcAddr string) *running {
	conn, err := grpc.NewClient(grpcAddr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return &running{t: t, httpAddr: httpAddr, grpcAddr: grpcAddr, conn: conn}
}

// storageArgs returns the end of a command line, for a store of the test's own.
func storageArgs(t testing.TB, kind string) []string {
	switch kind {
	case inMemory:
		return []string{kind}
	case onDisk:
		return []string{kind, filepath.Join(t.TempDir(), "data")}
	case onRedisCached: // A busy machine must not pass for an outage.
		return []string{kind, "redis://" + redistest.Start(t), "--response-timeout", "5000"}
	}
	return []string{kind, "redis://" + redistest.Start(t)}
}

// eachStore runs the test on each storage whose numbers are exact at every moment.
func eachStore(t *testing.T, test func(t *testing.T, storage ...string)) {
	t.Parallel()
	for _, kind := range []string{inMemory, onDisk, onRedis} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, storageArgs(t, kind)...)
		})
	}
}

type answer struct {
	status int
	body   string
	header http.Header
}

func (s *running) send(method, path, contentType, body string) answer {
	req, err := http.NewRequestWithContext(s.t.Context(), method, "http://"+s.httpAddr+path, strings.NewReader(body))
	require.NoError(s.t, err)
	req.Header.Set("Content-Type", contentType)
	response, err := http.DefaultClient.Do(req)
	require.NoError(s.t, err)
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return answer{response.StatusCode, string(data), response.Header}
}

func (s *running) get(path string) answer { return s.send(http.MethodGet, path, "", "") }

// post sends delta to the namespace shop, with entries such as "a=1 b=2".
func (s *running) post(path string, delta uint64, entries string) answer {
	values := map[string]string{}
	for _, entry := range descriptor(entries).GetEntries() {
		values[entry.GetKey()] = entry.GetValue()
	}
	body, err := json.Marshal(map[string]any{"namespace": "shop", "values": values, "delta": delta, "response_headers": "DraftVersion03"})
	require.NoError(s.t, err)
	return s.send(http.MethodPost, path, "application/json", string(body))
}

// remaining returns what is left on each of shop's counters, by its limit's name.
func (s *running) remaining() map[string]uint64 {
	var counters []counterJSON
	require.NoError(s.t, json.Unmarshal([]byte(s.get("/counters/shop").body), &counters))
	left := map[string]uint64{}
	for _, c := range counters {
		left[*cmp.Or(c.Limit.Name, new(""))] = c.Remaining
	}
	return left
}

func descriptor(entries string) *rls.Descriptor {
	d := new(rls.Descriptor)
	for entry := range strings.FieldsSeq(entries) {
		key, value, _ := strings.Cut(entry, "=")
		d.Entries = append(d.Entries, &commonv3.RateLimitDescriptor_Entry{Key: key, Value: value})
	}
	return d
}

func (s *running) tryAsk(domain string, hits uint32, descriptors ...string) (*rlsv3.RateLimitResponse, error) {
	req := &rlsv3.RateLimitRequest{Domain: domain, HitsAddend: hits}
	for _, entries := range descriptors {
		req.Descriptors = append(req.Descriptors, descriptor(entries))
	}
	return rlsv3.NewRateLimitServiceClient(s.conn).ShouldRateLimit(s.t.Context(), req)
}

// ask calls ShouldRateLimit.
func (s *running) ask(domain string, hits uint32, descriptors ...string) rlsv3.RateLimitResponse_Code {
	response, err := s.tryAsk(domain, hits, descriptors...)
	require.NoError(s.t, err)
	return response.GetOverallCode()
}

// tryKuadrant calls a method of Kuadrant's service. The request is JSON.
func (s *running) tryKuadrant(name, request string) (response map[string]any, _ error) {
	method := kuadrant.Schema.Services().Get(0).Methods().ByName(protoreflect.Name(name))
	in, out := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	if err := protojson.Unmarshal([]byte(request), in); err != nil {
		return nil, err
	}
	if err := s.conn.Invoke(s.t.Context(), "/kuadrant.service.ratelimit.v1.RateLimitService/"+name, in, out); err != nil {
		return nil, err
	}
	err := json.Unmarshal([]byte(protojson.Format(out)), &response)
	return response, err
}

func (s *running) kuadrant(name, request string) map[string]any {
	response, err := s.tryKuadrant(name, request)
	require.NoError(s.t, err)
	return response
}

func eventually(t testing.TB, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "it never came true")
	}
}
