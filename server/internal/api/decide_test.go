package api

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const patience, tick = 20 * time.Second, 10 * time.Millisecond

func TestReplicasTogetherAdmitExactlyTheLimit(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		a.want(200, "PUT /v1/tenants/shop/acme", `{"max": {"requests": 25}}`)
		var (
			admitted atomic.Int64
			burst    sync.WaitGroup
		)
		for i := range 60 {
			burst.Go(func() {
				if []*replica{a, b}[i%2].send("POST /v1/spend", acme("shop")).Code == 200 {
					admitted.Add(1)
				}
			})
		}
		burst.Wait()
		assert.EqualValues(t, 25, admitted.Load())
		refusal := b.want(429, "POST /v1/spend", acme("shop"))
		assert.Equal(t, "application/problem+json", refusal.Header().Get("Content-Type"))
		assert.NotEmpty(t, refusal.Header().Get("Retry-After"))
		assert.Equal(t, "25", refusal.Header().Get("RateLimit-Limit"))
	})
}

func TestAReservationEndsOnceOnAnyReplica(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		id := `"id": "` + bodyOf[decision](t, a.want(200, "POST /v1/reserve", acme("ai", tokens("60")))).ID + `"`
		assert.Contains(t, b.want(409, "POST /v1/reserve", acme("ai", id, tokens("1"))).Body.String(), `"running":true`)
		b.want(402, "POST /v1/reserve", acme("ai", tokens("60")))
		b.want(200, "POST /v1/extend", acme("ai", id, `"lease": "1h"`))
		assert.Equal(t, [2]int64{0, 60}, a.tokens())
		for _, r := range []*replica{b, a} {
			assert.NotContains(t, r.want(200, "POST /v1/commit", acme("ai", id, tokens("40"))).Body.String(), "overrun")
		}
		a.want(200, "POST /v1/cancel", acme("ai", id))
		a.want(409, "POST /v1/extend", acme("ai", id))
		assert.Equal(t, [2]int64{40, 0}, a.tokens())
		assert.Zero(t, a.counter("ai", "streams").Reserved)

		a.want(200, "POST /v1/reserve", acme("ai", `"id": "failed"`, tokens("50")))
		for _, r := range []*replica{b, a} {
			r.want(200, "POST /v1/cancel", acme("ai", `"id": "failed"`, tokens("5")))
		}
		assert.Equal(t, [2]int64{45, 0}, a.tokens())

		for _, r := range []*replica{b, a} {
			r.want(200, "POST /v1/refund", acme("ai", id))
			r.want(200, "POST /v1/record", acme("ai", `"id": "row"`, tokens("200")))
		}
		assert.Equal(t, [2]int64{205, 0}, a.tokens())
	})
}

func TestALateCommitIsChargedAndTellsOfAnOverrun(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		late := func(id, n string) {
			a.want(200, "POST /v1/reserve", acme("ai", id, tokens(n), `"lease": "20ms"`))
			require.Eventually(t, func() bool { return a.tokens()[1] == 0 }, patience, tick)
		}
		late(`"id": "fits"`, "10")
		assert.JSONEq(t, `{"id": "fits"}`, b.want(200, "POST /v1/commit", acme("ai", `"id": "fits"`)).Body.String())
		late(`"id": "late"`, "60")
		a.want(200, "POST /v1/reserve", acme("ai", `"id": "other"`, tokens("80")))
		b.want(402, "POST /v1/extend", acme("ai", `"id": "late"`))
		assert.JSONEq(t, `{"id": "late", "overrun": true}`, b.want(200, "POST /v1/commit", acme("ai", `"id": "late"`, tokens("50"))).Body.String())
		b.want(200, "POST /v1/commit", acme("ai", `"id": "late"`, tokens("50")))
		assert.Equal(t, [2]int64{60, 80}, a.tokens())

		a.want(200, "POST /v1/cancel", acme("ai", `"id": "other"`))
		b.want(200, "POST /v1/commit", acme("ai", `"id": "other"`, tokens("7")))
		assert.Equal(t, [2]int64{67, 0}, a.tokens())
	})
}

func TestACommitFindsTheCountersWithoutAttributes(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		list := `"attributes": {"list": "news"}`
		a.want(200, "POST /v1/reserve", acme("mail", `"id": "1"`, list))
		b.want(200, "POST /v1/commit", acme("mail", `"id": "1"`, `"amount": 3`))
		counters := bodyOf[decision](t, a.want(200, "POST /v1/counters", acme("mail", list))).Counters
		assert.Equal(t, []int64{3, 3}, []int64{counters[0].Used, counters[1].Used})
	})
}

func TestACommitRefusesAnAmountThatNothingWouldBeCharged(t *testing.T) {
	t.Parallel()
	r, id := start(t, Config{}), `"id": "job"`
	r.want(200, "POST /v1/reserve", acme("ai", id, `"amount": 2`, tokens("10")))
	for _, line := range []string{"POST /v1/commit", "POST /v1/cancel"} {
		assert.Contains(t, bodyOf[Problem](t, r.want(400, line, acme("ai", id, `"amount": 90`))).Detail, `"amounts": {"tokens": n}`)
	}
	assert.Equal(t, [2]int64{0, 10}, r.tokens())
	r.want(200, "POST /v1/commit", acme("ai", id, `"amount": 2`, tokens("90")))
	assert.Equal(t, [2]int64{90, 0}, r.tokens())
}

func TestARefundOfAPartGivesNothingBack(t *testing.T) {
	t.Parallel()
	r, id := start(t, Config{}), `"id": "row"`
	r.want(200, "POST /v1/record", acme("ai", id, tokens("40")))
	for _, part := range []string{`"amount": 5`, tokens("5")} {
		assert.Contains(t, bodyOf[Problem](t, r.want(400, "POST /v1/refund", acme("ai", id, part))).Detail, "gives back all")
	}
	assert.Equal(t, [2]int64{40, 0}, r.tokens())
}

func TestAReservationThatHoldsNothingCanBeEnded(t *testing.T) {
	onBothStores(t, func(_ *testing.T, a, b *replica) {
		a.want(200, "POST /v1/reserve", acme("shop", `"id": "free"`, `"amount": 0`))
		for _, verb := range []string{"extend", "commit", "cancel"} {
			b.want(200, "POST /v1/"+verb, acme("shop", `"id": "free"`))
			b.want(404, "POST /v1/"+verb, acme("shop", `"id": "mistyped"`))
		}
	})
}

func TestABadRequestNamesItsCauseAndChangesNothing(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.want(200, "POST /v1/reserve", acme("ai", `"id": "open"`, tokens("10")))
	const spend, commit, tenant, credit = "POST /v1/spend", "POST /v1/commit", "PUT /v1/tenants/shop/acme", "PUT /v1/tenants/ai/acme/credits/1"
	for _, c := range []struct {
		status            int
		line, body, cause string
	}{
		{400, spend, ``, "not JSON"},
		{400, spend, acme("shop") + "{}", "not JSON"},
		{400, spend, `null`, "the body must be a JSON object"},
		{400, spend, `{"tenant": "acme"}`, "namespace is missing"},
		{400, spend, `{"namespace": "shop"}`, "tenant is missing"},
		{404, spend, acme("shp"), `no namespace "shp"`},
		{400, spend, acme("shop", `"Amount": 1`), `"Amount" is unknown`},
		{400, spend, acme("shop", `"lease": "1s"`), `"lease" is unknown`},
		{400, spend, acme("shop", `"tenant": "other"`), `"tenant" is there twice`},
		{400, spend, `{"namespace": "shop", "tenant": 7}`, `"tenant" must be a string`},
		{400, spend, `{"namespace": "shop", "tenant": "\ud800"}`, "UTF-8"},
		{400, spend, "{\"namespace\": \"shop\", \"tenant\": \"\xff\"}", "UTF-8"},
		{400, spend, `{"namespace": "shop", "tenant": "` + strings.Repeat("x", 1025) + `"}`, "1025 bytes"},
		{413, spend, strings.Repeat(" ", 3<<20), "longer than"},
		{400, spend, acme("shop", `"amount": -1`), `"amount" must be a whole number`},
		{400, spend, acme("shop", `"amount": 1.5`), `"amount" must be a whole number`},
		{400, spend, acme("shop", `"amounts": {"requests": null}`), `"requests" must be a whole number`},
		{400, spend, acme("shop", `"amounts": {"reqs": 1}`), `the unit "reqs"`},
		{400, spend, acme("shop", `"attributes": {"userName": 7}`), `"userName" must be a string`},
		{400, spend, acme("shop", `"attributes": []`), `"attributes" must be a JSON object`},
		{400, spend, acme("shop", `"wait": 5`), `"wait" must be a duration`},
		{400, spend, acme("shop", `"wait": "2m"`), `at most "60s"`},
		{400, spend, acme("shop", `"id": ""`), "ID is empty"},
		{400, spend, acme("shop", `"at": "2020-01-01T00:00:00Z"`), `"at" is for /v1/record`},
		{400, spend, acme("mail"), `"sent" needs the attribute "list"`},
		{400, spend, acme("ai", tokens("1")), "needs /v1/reserve"},
		{400, "POST /v1/reserve", acme("ai"), `needs "amounts": {"tokens": n}`},
		{400, "POST /v1/reserve", acme("shop", `"lease": "0s"`), "from 1ms to 30 days"},
		{400, "POST /v1/release", acme("shop"), "--callback"},
		{400, commit, acme("ai"), "id is missing"},
		{400, commit, acme("ai", `"id": "open"`, `"amounts": {"token": 1}`), `the unit "token"`},
		{404, commit, acme("ai", `"id": "opn"`), `the id "opn"`},
		{400, "POST /v1/refund", acme("ai", `"id": "open"`), "cancel"},
		{400, tenant, `{"plan": "gold"}`, `no plan "gold"`},
		{400, tenant, `{"plan": "pro", "max": {"reqs": 1}}`, `no limit "reqs"`},
		{400, tenant, `{"max": {"reqs": null}}`, `no limit "reqs"`},
		{400, tenant, `{"max": {"requests": -1}}`, "whole number"},
		{400, tenant, `{"anchor": "soon"}`, "must be a time"},
		{400, "PUT /v1/tenants/mail/acme", `{"max": {"total": 1}}`, "global"},
		{400, "PUT /v1/tenants/shop/%FF", `{}`, "UTF-8"},
		{400, credit, `{"limit": "monthly"}`, `"amount"`},
		{400, credit, `{"limit": "streams", "amount": 1}`, "only a budget"},
		{400, credit, `{"limit": "monthly", "amount": 1, "expires": "2020-01-01T00:00:00Z"}`, "expire after"},
		{400, "PUT /v1/tenants/mail/acme/credits/1", `{"limit": "sent", "amount": 1}`, "variables"},
		{400, "POST /v1/reset", acme("shop", `"limit": "logins"`), "userName"},
		{400, "POST /v1/reset", acme("mail", `"limit": "total"`), "global"},
		{400, "POST /v1/purge", acme("ai", `"id": "open"`), `"id" is unknown`},
		{405, "GET /v1/spend", ``, "POST"},
		{404, "GET /v2", ``, "/openapi.json"},
	} {
		assert.Contains(t, bodyOf[Problem](t, r.want(c.status, c.line, c.body)).Detail, c.cause)
	}
	assert.Equal(t, [2]int64{0, 10}, r.tokens())
	assert.Zero(t, r.counter("shop", "requests").Used)
	assert.Zero(t, r.counter("mail", "total").Used)
	for _, namespace := range []string{"shop", "ai", "mail"} {
		assert.JSONEq(t, `{}`, r.want(200, "GET /v1/tenants/"+namespace+"/acme", "").Body.String())
	}
	r.want(200, spend, `{"namespace": "shop", "tenant": "\\ud800 \ud83d\ude00"}`)
}

func TestAStopAnswersThoseWhoWait(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.want(200, "POST /v1/reserve", acme("ai", tokens("1"), `"amount": 2`, `"lease": "1h"`))
	answered := make(chan int)
	go func() { answered <- r.send("POST /v1/reserve", acme("ai", tokens("1"), `"wait": "60s"`)).Code }()
	r.StopWaiting()
	assert.Equal(t, 503, <-answered)
	assert.Equal(t, [2]int64{0, 1}, r.tokens())
}

func TestTheServerFollowsAnOutageAndRecovers(t *testing.T) {
	t.Parallel()
	redis := startRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	r := start(t, Config{Store: onRedis(t, redis)})
	r.want(200, "PUT /v1/tenants/shop/acme", `{"plan": "pro"}`)
	r.want(200, "POST /v1/reserve", acme("ai", `"id": "job"`, tokens("10")))
	r.want(200, "GET /readyz", "")

	redis.Kill()
	r.want(503, "GET /readyz", "")
	r.want(200, "GET /healthz", "")
	assert.NotContains(t, r.want(503, "POST /v1/spend", acme("shop")).Body.String(), redis.Port())
	r.want(200, "POST /v1/spend", acme("open"))
	r.want(503, "POST /v1/reserve", acme("open")) // Nobody could commit it.
	r.want(503, "POST /v1/commit", acme("ai", `"id": "job"`))
	r.want(503, "PUT /v1/tenants/shop/acme", `{}`)

	require.NoError(t, redis.Restart())
	require.Eventually(t, func() bool { return r.send("POST /v1/commit", acme("ai", `"id": "job"`)).Code == 200 }, patience, tick)
	require.Eventually(t, func() bool { return r.send("POST /v1/spend", acme("shop")).Code == 200 }, patience, tick)
	r.want(200, "GET /readyz", "")
	assert.Equal(t, [2]int64{10, 0}, r.tokens())
	assert.EqualValues(t, 5, r.counter("shop", "requests").Max)
}

func TestTheCallbackCountsCapsAndBudgets(t *testing.T) {
	t.Parallel()
	var answer, question atomic.Value
	database := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		question.Store(string(body))
		text, _ := answer.Load().(string)
		_, _ = io.WriteString(w, text)
	}))
	defer database.Close()
	limits := parseLimits(t, `[{"namespace": "shop", "name": "projects", "max": 3}, {"namespace": "ai", "name": "monthly", "max": 9, "period": "month"}]`)
	r := start(t, Config{Callback: database.URL})
	require.NoError(t, r.SetLimits(limits))

	for tenant, bad := range map[string]string{"a": `{}`, "b": `{"count": -1}`, "c": `3`} {
		answer.Store(bad)
		r.want(503, "POST /v1/reserve", `{"namespace": "shop", "tenant": "`+tenant+`"}`)
	}
	answer.Store(`{"count": 3}`)
	r.want(402, "POST /v1/reserve", acme("shop"))
	assert.Equal(t, `{"key":{"namespace":"shop","limit":"projects","tenant":"acme"}}`, question.Load())
	answer.Store(`{"count": 2}`)
	r.want(200, "POST /v1/release", acme("shop"))
	r.want(200, "POST /v1/reserve", acme("shop", `"id": "1"`))
	r.want(400, "POST /v1/commit", acme("shop", `"id": "1"`, `"amount": 2`))
	r.want(200, "POST /v1/commit", acme("shop", `"id": "1"`))
	assert.EqualValues(t, 2, r.counter("ai", "monthly").Used)
	assert.Regexp(t, `"start":"\d+-\d+-01T00:00:00Z","end":"\d+-\d+-01T00:00:00Z"`, question.Load())

	without := start(t, Config{})
	require.ErrorContains(t, without.SetLimits(limits), "--callback")
	assert.EqualValues(t, 100, without.counter("ai", "monthly").Max, "a file that is refused changes no namespace")
}
