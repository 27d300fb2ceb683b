package api

import (
	"testing"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps/server/internal/rls"
)

func TestForwardAuthSpendsForItsHeaders(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.want(400, "GET /v1/auth/shop", "")
	r.want(400, "GET /v1/auth/shop", "", "X-Tenant", "other", "X-Tenant", "acme")
	r.want(400, "GET /v1/auth/shop", "", "X-Tenant", "acme", "X-Attr-UserName", "ann", "X-Attr-UserName", "bob")
	r.want(400, "GET /v1/auth/shop?deny=200", "", "X-Tenant", "acme")

	ann := []string{"X-Tenant", "acme", "x-attr-username", "ann"}
	assert.Equal(t, "0", r.want(200, "DELETE /v1/auth/shop", "", ann...).Header().Get("RateLimit-Remaining"))
	assert.Contains(t, r.want(429, "GET /v1/auth/shop", "", ann...).Body.String(), `"limit":"logins"`)
	denied := r.want(403, "GET /v1/auth/shop?deny=403", "", ann...).Header()
	assert.Equal(t, "429", denied.Get("X-Limit-Status"))
	assert.NotEmpty(t, denied.Get("Retry-After"))
	assert.EqualValues(t, 1, r.counter("shop", "requests").Used)

	news := []string{"X-Tenant", "acme", "X-Attr-List", "news"}
	r.want(200, "GET /v1/auth/mail?deny=403", "", news...)
	assert.Equal(t, "402", r.want(403, "GET /v1/auth/mail?deny=403", "", news...).Header().Get("X-Limit-Status"))
}

func TestDescriptorsMakeOneRequest(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	ask := func(domain string, entries ...string) (rls.Decision, error) {
		in := rls.Request{Domain: domain, Hits: 1}
		for i := 0; i < len(entries); i += 2 {
			in.Descriptors = append(in.Descriptors, &rls.Descriptor{Entries: []*commonv3.RateLimitDescriptor_Entry{{Key: entries[i], Value: entries[i+1]}}})
		}
		return r.shouldRateLimit(t.Context(), in)
	}
	for _, bad := range [][]string{{"shop"}, {"shp", "tenant", "acme"}, {"shop", "tenant", "acme", "tenant", "other"}, {"mail", "tenant", "acme"}} {
		_, err := ask(bad[0], bad[1:]...)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), bad)
	}
	for _, overLimit := range []bool{false, true} {
		decision, err := ask("shop", "tenant", "acme", "userName", "ann", "tenant", "acme")
		require.NoError(t, err)
		assert.Equal(t, overLimit, decision.OverLimit)
		assert.Contains(t, decision.Headers, rls.Header{Key: "Ratelimit-Remaining", Value: "0"})
	}
	assert.EqualValues(t, 1, r.counter("shop", "requests").Used)
}
