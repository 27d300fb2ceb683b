package limitador

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// byAnn returns a request for one of ann's posts, with further fields.
func byAnn(format string, args ...any) string {
	return `{"domain": "shop", "descriptors": [{"entries": [{"key": "method", "value": "POST"}, {"key": "user", "value": "ann"}]}], ` +
		fmt.Sprintf(format, args...) + "}"
}

func TestShouldRateLimitSendsHeadersOnlyIfAsked(t *testing.T) {
	t.Parallel()
	response, err := start(t, shop, "-H", "DRAFT_VERSION_03").tryAsk("shop", 0, annPosts)
	require.NoError(t, err)
	var headers []string
	for _, header := range response.GetResponseHeadersToAdd() {
		headers = append(headers, header.GetKey()+": "+header.GetValue())
	}
	assert.Equal(t, []string{`X-RateLimit-Limit: 5, 5;w=60;name="posts", 100;w=3600`, "X-RateLimit-Remaining: 4", "X-RateLimit-Reset: 60"}, headers)
	assert.Empty(t, response.GetStatuses())

	s := start(t, shop)
	response, err = s.tryAsk("shop", 6, annPosts)
	require.NoError(t, err)
	assert.Equal(t, overLimit, response.GetOverallCode())
	assert.Empty(t, response.GetResponseHeadersToAdd())
	assert.Equal(t, rlsv3.RateLimitResponse_UNKNOWN, s.ask("", 1))
	assert.Equal(t, granted, s.ask("none", 1000))
}

func TestCheckRateLimitAsksForOneAndReportCountsAll(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, shop, storage...)
		for i, step := range []struct{ method, hits, want string }{
			{"CheckRateLimit", "50", "OK"}, {"Report", "4", "OK"}, {"CheckRateLimit", "50", "OK"},
			{"Report", "0", "OK"}, {"CheckRateLimit", "0", "OVER_LIMIT"}, {"Report", "10", "OK"},
		} {
			assert.Equal(t, step.want, s.kuadrant(step.method, byAnn(`"hits_addend": %s`, step.hits))["overallCode"], "step %d", i)
		}
		assert.Equal(t, map[string]uint64{"": 85, "posts": 0}, s.remaining())
	})
}

func TestAHoldKeepsRoomFromOtherReservationsUntilItsCommit(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, shop, storage...)
		reserve := func(amount int) map[string]any { return s.kuadrant("Reserve", byAnn(`"amount": %d`, amount)) }
		commit := func(id any, amount int) bool {
			return s.kuadrant("Commit", byAnn(`"reservation_id": %q, "actual_amount": %d`, id, amount))["reservationReleased"] == true
		}
		first := reserve(4)
		assert.Equal(t, []any{"OK", "2"}, []any{first["code"], first["reservedAmount"]}, "it holds half of 5 at most")
		assert.Equal(t, map[string]any{"code": "OVER_LIMIT"}, reserve(4))
		second := reserve(3)
		assert.Equal(t, "OK", second["code"])
		assert.Equal(t, "OVER_LIMIT", reserve(2)["code"])
		assert.Equal(t, 200, s.post("/check", 5, annPosts).status, "other methods ignore holds")

		assert.True(t, commit(first["reservationId"], 1))
		assert.False(t, commit(first["reservationId"], 1))
		assert.True(t, commit(second["reservationId"], 0))
		assert.False(t, commit("", 1))
		assert.False(t, commit(strings.Repeat("x", 2000)+"-99999999999999", 0))
		assert.Equal(t, map[string]uint64{"": 97, "posts": 2}, s.remaining())
		assert.Equal(t, "OVER_LIMIT", reserve(3)["code"])
		assert.Equal(t, "OK", reserve(2)["code"])
		assert.Empty(t, s.kuadrant("Reserve", `{"amount": 1}`))
	})
}

func TestAHoldEndsWithItsTTLOrItsWindow(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ seconds, ttl, longest string }{{"3600", "0.3s", "3600"}, {"3600", "3600s", "300ms"}, {"1", "3600s", "3600"}} {
		s := start(t, "- {namespace: shop, max_value: 5, conditions: [], variables: [], seconds: "+c.seconds+"}",
			"--max-reservation-fraction", "1", "--max-reservation-ttl", c.longest)
		reserve := byAnn(`"amount": 5, "ttl": %q`, c.ttl)
		first := s.kuadrant("Reserve", reserve)
		require.Equal(t, "5", first["reservedAmount"])
		eventually(t, func() bool { return s.kuadrant("Reserve", reserve)["code"] == "OK" })
		assert.Empty(t, s.kuadrant("Commit", byAnn(`"reservation_id": %q`, first["reservationId"])), "nothing was released")
	}
}

func TestRacingReservationsAndCommitsNeverPassTheLimit(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, "- {namespace: shop, max_value: 40, seconds: 3600, conditions: [], variables: []}", storage...)
		var admitted atomic.Int64
		work := func() {
			for {
				held, err := s.tryKuadrant("Reserve", byAnn(`"amount": 1`))
				if !assert.NoError(t, err) || held["code"] != "OK" {
					return
				}
				admitted.Add(1)
				_, err = s.tryKuadrant("Commit", byAnn(`"reservation_id": %q, "actual_amount": 1`, held["reservationId"]))
				assert.NoError(t, err)
			}
		}
		var callers sync.WaitGroup
		for range 16 {
			callers.Go(work)
		}
		callers.Wait()
		work() // A race can refuse while a commit is seen twice.
		assert.EqualValues(t, 40, admitted.Load())
	})
}

func TestReservationsCanBeDisabled(t *testing.T) {
	t.Parallel()
	s := start(t, shop, "--disable-reservations")
	for _, method := range []string{"Reserve", "Commit"} {
		_, err := s.tryKuadrant(method, `{"domain": "shop"}`)
		assert.Equal(t, codes.Unimplemented, status.Code(err))
	}
}

func TestGrpcurlCallsBothServicesByReflection(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("grpcurl"); err != nil {
		t.Skip("grpcurl is not on the PATH")
	}
	grpcurl := func(args ...string) (string, error) {
		out, err := exec.CommandContext(t.Context(), "grpcurl", append([]string{"-plaintext"}, args...)...).CombinedOutput()
		return string(out), err
	}
	s := start(t, shop, "--grpc-reflection-service")
	const envoys, kuadrants = "envoy.service.ratelimit.v3.RateLimitService/", "kuadrant.service.ratelimit.v1.RateLimitService/"
	for _, step := range []struct{ method, request, want string }{
		{envoys + "ShouldRateLimit", byAnn(`"hits_addend": 3`), `"OK"`},
		{envoys + "ShouldRateLimit", byAnn(`"hits_addend": 3`), `"OVER_LIMIT"`},
		{kuadrants + "Reserve", byAnn(`"amount": 2, "ttl": "5s"`), `"reservationId"`},
		{kuadrants + "Commit", byAnn(`"actual_amount": 2`), `{}`},
		{kuadrants + "CheckRateLimit", byAnn(`"hits_addend": 1`), `"OVER_LIMIT"`},
	} {
		out, err := grpcurl("-d", step.request, s.grpcAddr, step.method)
		require.NoError(t, err, out)
		assert.Contains(t, out, step.want, step.method)
	}
	out, err := grpcurl(start(t, shop).grpcAddr, "list")
	require.Error(t, err)
	assert.Contains(t, out, "does not support the reflection API")
}

// The files are from Kuadrant's repositories. They lie beside the checkout, or where LIMITADOR_FILES says.
func TestOtherPeoplesFilesAreEnforced(t *testing.T) {
	t.Parallel()
	dir := os.Getenv("LIMITADOR_FILES")
	if dir == "" {
		dir = "../../../../shared/limitador-files"
		if _, err := os.Stat(dir); err != nil {
			t.Skip("LIMITADOR_FILES is not set")
		}
	}
	for name, c := range map[string]struct {
		domain, entries string
		most            uint32
	}{
		"server-example.yaml":     {"test_namespace", "req.method=POST user_id=1", 5},
		"remote-address.yaml":     {"ratelimit-source", "source.remote_address=a", 30},
		"check-report.yaml":       {"domain-a", "a=1", 100},
		"v1-kubernetes.yaml":      {"kuard", "per_hostname_per_second_burst=a", 1000},
		"v1-operator-sample.yaml": {"toystore-app", "get_toy=yes", 2},
	} {
		s := startOn(t, filepath.Join(dir, name))
		assert.Equal(t, granted, s.ask(c.domain, c.most+1, "other=1"), name)
		assert.Equal(t, granted, s.ask(c.domain, c.most, c.entries), name)
		assert.Equal(t, overLimit, s.ask(c.domain, 1, c.entries), name)
	}
}
