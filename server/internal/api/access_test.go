package api

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var placeholders = strings.NewReplacer("{namespace}", "shop", "{tenant}", "acme", "{id}", "1")

func TestOpenAPIDescribesTheRoutesAndTheirTokens(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Access: Access{Token: "token", AdminToken: "adminToken", Exposed: true}})
	type operation struct {
		Security    []map[string][]string
		RequestBody struct {
			Content map[string]struct {
				Schema struct {
					Ref string `json:"$ref"`
				}
			}
		}
	}
	doc := bodyOf[struct {
		Paths      map[string]map[string]json.RawMessage
		Components struct {
			Schemas map[string]struct{ Properties map[string]json.RawMessage }
		}
	}](t, r.want(200, "GET /openapi.json", "", "Authorization", "Bearer token"))
	require.ElementsMatch(t, slices.Collect(maps.Keys(r.routes())), slices.Collect(maps.Keys(doc.Paths)))

	credentials := map[string][]string{
		"token": {"Authorization", "Bearer token"}, "adminToken": {"Authorization", "bearer adminToken"},
		"proxyToken": {"X-Rediscaps-Token", "token"}, "wrong": {"Authorization", "Bearer toke"}, "none": nil,
	}
	for path, route := range r.routes() {
		delete(doc.Paths[path], "parameters")
		delete(doc.Paths[path], "description")
		assert.Len(t, doc.Paths[path], len(route.methods), path)
		for method := range route.methods {
			method = strings.Replace(method, anyMethod, "GET", 1)
			var op operation
			line := method + " " + placeholders.Replace(path)
			require.NoError(t, json.Unmarshal(doc.Paths[path][strings.ToLower(method)], &op), line)
			for name, header := range credentials {
				allowed := len(op.Security) == 0 || slices.ContainsFunc(op.Security, func(s map[string][]string) bool { return hasKey(s, name) })
				w := r.send(line, `{"?": 1}`, header...)
				assert.Equal(t, allowed, w.Code != 401, "%s with %s", line, name)

				ref := op.RequestBody.Content["application/json"].Schema.Ref
				if assert.Equal(t, allowed && ref != "", strings.Contains(w.Body.String(), "the fields are"), line) && allowed && ref != "" {
					described := slices.Sorted(maps.Keys(doc.Components.Schemas[strings.TrimPrefix(ref, "#/components/schemas/")].Properties))
					assert.Contains(t, bodyOf[Problem](t, w).Detail, `["`+strings.Join(described, `" "`)+`"]`, line)
				}
			}
		}
	}
}

func TestWithNoTokenAWebPageGetsOnlyA403(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	for path, route := range r.routes() {
		for method := range route.methods {
			for _, header := range [][]string{
				{"Origin", "https://example.com"}, {"Origin", "null"}, {"Origin", "http://localhost:3000"}, {"Sec-Fetch-Site", "cross-site"},
				{"Host", "example.com:8080"}, {"Host", "localhost.example.com"}, {"Host", "0.0.0.0:8080"}, {"Host", ""},
			} {
				if route.guard != forProxies {
					r.want(403, method+" "+placeholders.Replace(path), acme("shop"), header...)
				}
			}
		}
	}
	for _, host := range []string{"127.0.0.1:8080", "[::1]:8080", "LOCALHOST"} {
		r.want(200, "GET /v1/tenants/shop/acme", "", "Host", host)
	}
	assert.Zero(t, r.counter("shop", "requests").Used)
	r.want(200, "GET /v1/auth/shop", "", "X-Tenant", "acme", "Host", "example.com", "Origin", "https://example.com")
}

func TestWithNoAdminTokenTheAdminRoutesAreForLoopbackOnly(t *testing.T) {
	t.Parallel()
	exposed, local := start(t, Config{Access: Access{Token: "t", Exposed: true}}), start(t, Config{Access: Access{Token: "t"}})
	exposed.want(200, "POST /v1/spend", acme("shop"), "Authorization", "Bearer t", "Host", "example.com")
	exposed.want(403, "GET /v1/tenants/shop/acme", "", "Authorization", "Bearer t")
	exposed.want(403, "POST /v1/refund", acme("shop"), "Authorization", "Bearer ")
	local.want(401, "GET /v1/tenants/shop/acme", "")
	local.want(200, "GET /v1/tenants/shop/acme", "", "Authorization", "Bearer t")
}

func TestNoClientsTextReachesTheMetrics(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.want(200, "POST /v1/spend", acme("shop", `"attributes": {"userName": "acme"}`))
	r.want(404, "POST /v1/spend", acme("acme"))
	r.want(404, "ACME /acme", "")
	r.want(200, "GET /v1/tenants/shop/acme", "")
	metrics := r.want(200, "GET /metrics", "").Body.String()
	assert.NotContains(t, strings.ToLower(metrics), "acme")
	assert.Contains(t, metrics, `rediscaps_requests_total{route="/v1/spend",status="404"} 1`)
	assert.Contains(t, metrics, `rediscaps_events_total{limit="logins",namespace="shop",op="reserve",outcome="granted"} 1`)
}

func TestNoPathIsRedirectedToAnotherRecord(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	for _, path := range []string{"shop/acme/credits/..", "shop/../ai/acme", "shop/./usage", "shop//usage"} {
		r.want(404, "DELETE /v1/tenants/"+path, "")
	}
	r.want(200, "DELETE /v1/tenants/shop/%2E%2E/credits/%2F%2F", "")
}
