package limitador

import (
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// startProcess runs a server in a process of its own, which stop kills.
func startProcess(t *testing.T, file string, storage ...string) *running {
	cmd := exec.Command(os.Args[0], slices.Concat(onLoopback, []string{"--structured-logs", file}, storage)...)
	cmd.Env = append(os.Environ(), asServer+"=1")
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	log, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	kill := sync.OnceFunc(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	t.Cleanup(kill)
	var serving struct{ HTTP, GRPC string }
	require.NoError(t, json.NewDecoder(log).Decode(&serving))
	s := connect(t, serving.HTTP, serving.GRPC)
	s.stop = kill
	return s
}

const (
	burstLimit = 1500
	burstFile  = "- {namespace: shop, seconds: 3600, max_value: 1500, conditions: [\"descriptors[0].k == 'v'\"], variables: []}"
)

// burst has each of many callers ask one of the replicas until it is refused, or fails.
// It calls admitted with the number of each grant, and returns the totals.
func burst(replicas []*running, admitted func(n int64)) (grants, failures int64) {
	var granting, failing atomic.Int64
	var callers sync.WaitGroup
	for i := range 48 {
		callers.Go(func() {
			for granting.Load() <= 2*burstLimit {
				response, err := replicas[i%len(replicas)].tryAsk("shop", 1, "k=v")
				if err != nil {
					failing.Add(1)
				}
				if response.GetOverallCode() != granted {
					return
				}
				admitted(granting.Add(1))
			}
		})
	}
	callers.Wait()
	return granting.Load(), failing.Load()
}

func TestThreeReplicasAdmitExactlyTheLimitAndNoMoreIfOneIsKilled(t *testing.T) {
	for _, kind := range []string{onRedis, onRedisCached} {
		replicas := func(t *testing.T) []*running {
			file, storage := writeTemp(t, burstFile), storageArgs(t, kind)
			return []*running{startProcess(t, file, storage...), startProcess(t, file, storage...), startProcess(t, file, storage...)}
		}
		t.Run(kind, func(t *testing.T) {
			grants, failures := burst(replicas(t), func(int64) {})
			assert.Equal(t, []int64{burstLimit, 0}, []int64{grants, failures})
		})
		t.Run(kind+" with a kill", func(t *testing.T) {
			all := replicas(t)
			grants, failures := burst(all, func(n int64) {
				if n == burstLimit/5 {
					all[0].stop()
				}
			})
			assert.Positive(t, failures)
			assert.LessOrEqual(t, grants, int64(burstLimit))
			assert.Greater(t, grants, int64(burstLimit/2), "the others go on")
		})
	}
}

func TestCountsAndHoldsOnDiskOutlastAKill(t *testing.T) {
	t.Parallel()
	file, storage := writeTemp(t, shop), storageArgs(t, onDisk)
	s := startProcess(t, file, storage...)
	require.Equal(t, granted, s.ask("shop", 3, annPosts))
	held := s.kuadrant("Reserve", byAnn(`"amount": 2`))
	s.stop()

	s = startOn(t, file, storage...)
	assert.Equal(t, map[string]uint64{"": 97, "posts": 2}, s.remaining())
	assert.Equal(t, "OVER_LIMIT", s.kuadrant("Reserve", byAnn(`"amount": 1`))["code"])
	assert.Equal(t, true, s.kuadrant("Commit", byAnn(`"reservation_id": %q`, held["reservationId"]))["reservationReleased"])
}

func TestAStopGivesUnusedBlocksBack(t *testing.T) {
	t.Parallel()
	storage := append(storageArgs(t, onRedisCached), "--flush-period", "60000")
	s := start(t, burstFile, storage...)
	for range 100 {
		require.Equal(t, granted, s.ask("shop", 1, "k=v"))
	}
	require.Less(t, s.remaining()[""], uint64(burstLimit-100), "it holds a block")
	s.stop()
	assert.EqualValues(t, burstLimit-100, start(t, burstFile, storage...).remaining()[""])
}

func TestAnOutageIsAnErrorAndTheServerRecovers(t *testing.T) {
	t.Parallel()
	for kind, partitioned := range map[string]string{onRedis: "0", onRedisCached: "1"} {
		redis := redistest.New(t)
		s := start(t, shop, kind, "redis://"+redis.Addr)
		require.Equal(t, granted, s.ask("shop", 1))

		redis.SetDown(true)
		_, err := s.tryAsk("shop", 1)
		assert.Equal(t, status.New(codes.Unavailable, "Service unavailable").String(), status.Convert(err).String())
		for _, method := range []string{"CheckRateLimit", "Reserve"} {
			_, err = s.tryKuadrant(method, `{"domain": "shop"}`)
			assert.Equal(t, codes.Unavailable, status.Code(err), method)
		}
		for path, body := range map[string]string{"/check_and_report": "null", "/check": "Internal server error", "/report": "Internal server error"} {
			got := s.post(path, 1, "")
			assert.Equal(t, []any{500, body}, []any{got.status, got.body}, path)
		}
		assert.Equal(t, []int{500, 503, 200, 200},
			[]int{s.get("/counters/shop").status, s.get("/readyz").status, s.get("/healthz").status, s.get("/status").status})
		page := s.get("/metrics").body
		assert.Contains(t, page, "\ndatastore_partitioned "+partitioned)
		assert.Contains(t, page, "\ndatastore_latency_count 2")

		redis.SetDown(false)
		eventually(t, func() bool { return s.post("/check", 1, "").status == 200 })
		assert.Equal(t, 200, s.get("/readyz").status)
		assert.Equal(t, granted, s.ask("shop", 99), "what failed was not counted")
		assert.Equal(t, overLimit, s.ask("shop", 1))
	}
}
