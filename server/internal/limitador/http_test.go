package limitador

import (
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/server/internal/serve"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const annPosts = "method=POST user=ann"

func TestARequestCountsOnAllItsCountersOrOnNone(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, shop, storage...)
		for i, step := range []struct {
			path    string
			delta   uint64
			entries string
			status  int
			body    string
		}{
			{"/check_and_report", 6, annPosts, 429, "null"},
			{"/check_and_report", math.MaxUint64, annPosts, 429, "null"},
			{"/check", 5, annPosts, 200, "null"},
			{"/check_and_report", 4, annPosts, 200, "null"},
			{"/check", 2, annPosts, 429, "Too many requests"},
			{"/check_and_report", 2, annPosts, 429, "null"},
			{"/check_and_report", 1, annPosts, 200, "null"},
			{"/check_and_report", 0, annPosts, 200, "null"},
			{"/check_and_report", 10, "method=GET user=ann", 200, "null"},
			{"/check_and_report", 10, "method=POST", 200, "null"},
			{"/report", 3, annPosts, 200, "null"},
			{"/check_and_report", 0, annPosts, 429, "null"},
			{"/check", 0, annPosts, 429, "Too many requests"},
			{"/check", 5, "method=POST user=bob", 200, "null"},
		} {
			got := s.post(step.path, step.delta, step.entries)
			assert.Equal(t, []any{step.status, step.body}, []any{got.status, got.body}, "step %d", i)
		}
		assert.Equal(t, map[string]uint64{"": 72, "posts": 0}, s.remaining())
	})
}

func TestARefusalOpensNoWindow(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, shop, storage...)
		require.Equal(t, 200, s.post("/check_and_report", 100, "").status)
		require.Equal(t, 429, s.post("/check_and_report", 1, annPosts).status)
		assert.Equal(t, map[string]uint64{"": 0}, s.remaining())
	})
}

func TestExtremeNumbersDoNotWrap(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, `
- {namespace: shop, seconds: 0, max_value: 2, conditions: ["k == 'instant'"], variables: []}
- {namespace: shop, name: huge, seconds: 18446744073709551615, max_value: 18446744073709551615, conditions: ["k == 'huge'"], variables: []}
- {namespace: shop, name: small, seconds: 60, max_value: 5, conditions: ["k == 'small'"], variables: []}
- {namespace: shop, seconds: 60, conditions: ["k == 'none'"], variables: []}`, storage...)
		for range 3 {
			assert.Equal(t, 200, s.post("/check_and_report", 2, "k=instant").status)
			assert.Equal(t, 200, s.post("/report", math.MaxUint64, "k=small").status)
		}
		assert.Equal(t, 429, s.post("/check_and_report", 3, "k=instant").status)
		assert.Equal(t, 429, s.post("/check_and_report", 1, "k=small").status)
		assert.Equal(t, 429, s.post("/check_and_report", 1, "k=none").status)
		assert.Equal(t, 200, s.post("/check_and_report", 7, "k=huge").status)
		assert.Equal(t, map[string]uint64{"huge": math.MaxUint64 - 7, "small": 0}, s.remaining())
	})
}

func TestHeadersListTheFullestCounterFirst(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, strings.Replace(shop, "name: posts", `name: "\"a\"\r\nb"`, 1), storage...)
		headers := func(a answer) []string {
			return []string{a.header.Get("X-RateLimit-Limit"), a.header.Get("X-RateLimit-Remaining")}
		}
		const both = `5, 5;w=60;name="'a'  b", 100;w=3600`
		first := s.post("/check_and_report", 2, annPosts)
		assert.Equal(t, []string{both, "3"}, headers(first))
		assert.Equal(t, "60", first.header.Get("X-RateLimit-Reset"))
		assert.Equal(t, []string{both, "0"}, headers(s.post("/check_and_report", 4, annPosts)))
		assert.Equal(t, []string{"100, 100;w=3600", "1"}, headers(s.post("/check_and_report", 97, "")))
		assert.Equal(t, []string{`100, 100;w=3600, 5;w=60;name="'a'  b"`, "0"}, headers(s.post("/check_and_report", 2, annPosts)))

		assert.Equal(t, []string{"", ""}, headers(s.post("/check", 1, annPosts)))
		for _, body := range []string{
			`{"namespace": "shop", "values": {}, "delta": 0, "response_headers": "other"}`,
			`{"namespace": "none", "values": {}, "delta": 9, "response_headers": "DraftVersion03"}`,
		} {
			got := s.send("POST", "/check_and_report", "application/json; charset=utf-8", body)
			assert.Equal(t, 200, got.status)
			assert.Equal(t, []string{"", ""}, headers(got))
		}
	})
}

func TestABadRequestIsExplainedAndCountsNothing(t *testing.T) {
	t.Parallel()
	s := start(t, shop+`- {namespace: shop, seconds: 9, max_value: 9, conditions: ["int(descriptors[0].n) > 1"], variables: []}`)
	for _, path := range []string{"/check_and_report", "/check", "/report"} {
		for body, want := range map[string]string{
			`{`:  "not JSON",
			`[]`: "must be a JSON object",
			`{"Namespace": "shop", "values": {}, "delta": 1}`:           `"namespace" is missing`,
			`{"namespace": "shop", "values": null, "delta": 1}`:         `"values" is missing`,
			`{"namespace": "shop", "values": {}}`:                       `"delta" is missing`,
			`{"namespace": "shop", "values": {}, "delta": -1}`:          `"delta" must be`,
			`{"namespace": "shop", "values": {"a": 1}, "delta": 1}`:     `"values" must be`,
			`{"namespace": "shop", "values": {"a": null}, "delta": 1}`:  `"values" must be`,
			`{"namespace": "shop", "values": {"n": "x"}, "delta": 1}`:   `int(descriptors[0].n)`,
			`{"namespace": "` + "\xff" + `", "values": {}, "delta": 1}`: "UTF-8",
		} {
			got := s.send("POST", path, "application/json", body)
			assert.Equal(t, 400, got.status, body)
			assert.Contains(t, got.body, want)
		}
		assert.Equal(t, 400, s.send("POST", path, "text/plain", `{"namespace": "shop", "values": {}, "delta": 1}`).status)
		assert.Equal(t, 413, s.send("POST", path, "application/json", strings.Repeat(" ", serve.MaxBody+1)).status)
		assert.Equal(t, 404, s.get(path).status)
	}
	assert.Empty(t, s.remaining())
}

func TestLimitsAndCountersAreListed(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		long := strings.Repeat("n", 300)
		s := start(t, `
- {namespace: a/b, id: one, seconds: 60, max_value: 5, conditions: [], variables: ["descriptors[0]['u']"]}
- {namespace: `+long+`, seconds: 60, max_value: 1, conditions: [], variables: []}`, storage...)
		const limit = `{"id": "one", "namespace": "a/b", "max_value": 5, "seconds": 60, "name": null, "conditions": [], "variables": ["descriptors[0]['u']"]}`
		assert.JSONEq(t, "["+limit+"]", s.get("/limits/a%2Fb").body)

		require.Equal(t, granted, s.ask("a/b", 2, `u={"*:é}`))
		var counters []map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(s.get("/counters/a%2Fb").body), &counters))
		require.Len(t, counters, 1)
		assert.JSONEq(t, limit, string(counters[0]["limit"]))
		assert.JSONEq(t, `{"descriptors[0]['u']": "{\"*:é}"}`, string(counters[0]["set_variables"]))
		assert.Equal(t, "3", string(counters[0]["remaining"]))
		assert.Regexp(t, `^[1-6]\d$`, string(counters[0]["expires_in_seconds"]))

		assert.Equal(t, []string{"[]", "[]"}, []string{s.get("/limits/none").body, s.get("/counters/none").body})
		assert.Equal(t, []any{granted, overLimit}, []any{s.ask(long, 1), s.ask(long, 1)})
	})
}

func TestTheSpecHasExactlyTheRoutes(t *testing.T) {
	t.Parallel()
	var spec struct {
		Paths map[string]map[string]json.RawMessage
	}
	require.NoError(t, json.Unmarshal([]byte(start(t, shop).get("/api/spec").body), &spec))
	var described []string
	for path, methods := range spec.Paths {
		for method := range methods {
			described = append(described, strings.ToUpper(method)+" "+path)
		}
	}
	assert.ElementsMatch(t, slices.Collect(maps.Keys(newService(new(options), storage.Memory()).routes(nil))), described)
}
