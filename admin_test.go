package rediscaps_test

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAdminServesTheCurrentLimitsUnderAnyPrefix(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5)).Start()
	p.MustSetLimits(rig.Hourly(rediscaps.Unlimited))
	p.SetDown(true)
	for _, target := range []string{"/limits", "/ops/caps/limits", "/ops/limits/"} {
		response := rig.AskAdmin(p, http.MethodGet, target)
		assert.Equal(t, "application/json", response.Header().Get("Content-Type"))
		assert.Equal(t, "no-store", response.Header().Get("Cache-Control"))
		assert.JSONEq(t, `{"limits": [{"namespace": "shop", "name": "hourly", "max": "unlimited", "window": "1h"}]}`, response.Body.String())
	}
}

func TestAdminPagesThroughATenantsCountersByName(t *testing.T) {
	t.Parallel()
	const tenant = "a&b \xff"
	p := rig.NewShop(t, rig.SplitBy(rig.Projects(5), "user"), rig.Hourly(9)).Start()
	want := []rediscaps.Key{rig.ShopKey("hourly", tenant)}
	for _, user := range []string{"\xfe", "ann", "bob"} {
		p.MustCreate(rediscaps.For(tenant).With("user", user), 1)
		want = append(want, rig.ShopKey("projects", tenant).With("user", user))
	}
	p.MustCreate(rig.Acme.With("user", "ann"), 1)

	rig.AssertAdminPages(t, p, "/counters?tenant="+url.QueryEscape(tenant), want)
	assert.JSONEq(t, `{"counters": []}`, rig.AskAdmin(p, http.MethodGet, "/counters?tenant=nobody").Body.String())
}

func TestAdminPagesThroughTheFullestCountersFirst(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(9))
	p := s.Start(s.WithPlans)
	var want []rediscaps.Key
	for _, c := range []struct {
		tenant     string
		used, plan int64
	}{
		{"suspended", 3, 0}, {"over", 3, 2}, {"full", 1, 1}, {"third-a", 3, 9}, {"third-b", 1, 3}, {"big", 8, 100},
		{"boundless", 9, rediscaps.Unlimited},
	} {
		req := rediscaps.For(c.tenant)
		p.MustCreate(req.N(c.used), 1)
		s.SetPlan(c.tenant, c.plan)
		require.NoError(t, p.Refresh(t.Context(), req))
		want = append(want, rig.ShopKey("hourly", c.tenant))
	}
	rig.AssertAdminPages(t, p, "/nearest?", want)

	_, cursor := rig.AdminPage(t, p, "/nearest?page_size=4")
	require.NoError(t, p.Reset(t.Context(), want[3]))
	rest, _ := rig.AdminPage(t, p, "/nearest?cursor="+cursor)
	assert.Equal(t, want[4:], rest, "a cursor outlives its counter")
}

func TestAdminTurnsAwayWhatItDoesNotServe(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Hourly(5)).Start()
	p.MustCreate(rig.Acme, 1)
	for target, want := range map[string]struct {
		status int
		detail string
	}{
		"/":                       {http.StatusNotFound, "limits, counters and nearest"},
		"/counters":               {http.StatusBadRequest, "the tenant is empty"},
		"/counters?tenant=%zz":    {http.StatusBadRequest, "the query is malformed"},
		"/nearest?page_size=0":    {http.StatusBadRequest, "page_size"},
		"/nearest?page_size=1001": {http.StatusBadRequest, "page_size"},
		"/nearest?page_size=ten":  {http.StatusBadRequest, "page_size"},
		"/nearest?cursor=!":       {http.StatusBadRequest, "cursor"},
		"/nearest?cursor=bnVsbA":  {http.StatusBadRequest, "cursor"}, // null
		"/nearest?cursor=e30":     {http.StatusBadRequest, "cursor"}, // {}
		"/nearest?tenant=acme":    {http.StatusBadRequest, "tenant"},
		"/nearest?pagesize=1":     {http.StatusBadRequest, "pagesize"},
	} {
		response := rig.AskAdmin(p, http.MethodGet, target)
		assert.Equal(t, want.status, response.Code, target)
		assert.Equal(t, "application/problem+json", response.Header().Get("Content-Type"), target)
		assert.Contains(t, response.Body.String(), want.detail)
	}

	for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodDelete} {
		response := rig.AskAdmin(p, method, "/limits")
		assert.Equal(t, http.StatusMethodNotAllowed, response.Code)
		assert.Equal(t, "GET, HEAD", response.Header().Get("Allow"))
	}

	p.SetDown(true)
	response := rig.AskAdmin(p, http.MethodGet, "/nearest")
	assert.Equal(t, http.StatusServiceUnavailable, response.Code)
	assert.NotContains(t, response.Body.String(), "MASTERDOWN")
}
