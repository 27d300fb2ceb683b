package api

import (
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

func TestAChangeOfTheRecordHoldsOnAllReplicasAtOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		for _, step := range []struct {
			method, body string
			max          int64
		}{
			{"GET", ``, 2},
			{"PUT", `{"plan": "pro"}`, 5},
			{"PATCH", `{"max": {"requests": "unlimited"}}`, rediscaps.Unlimited},
			{"PATCH", `{"max": {"requests": 1, "logins": 3}}`, 1},
			{"PATCH", `{"max": {"requests": null}}`, 5},
			{"PUT", `{"max": {"requests": 9}}`, 9},
			{"PATCH", `{"max": null}`, 2},
			{"PATCH", `{"plan": "pro"}`, 5},
			{"DELETE", ``, 2},
		} {
			a.want(200, step.method+" /v1/tenants/shop/acme", step.body)
			assert.Equal(t, step.max, b.counter("shop", "requests").Max, step)
		}
		a.want(200, "PUT /v1/tenants/ai/acme", `{"anchor": "2024-01-15T00:00:00+02:00"}`)
		assert.Equal(t, "14 22:00", b.counter("ai", "monthly").PeriodEnd.Format("02 15:04"))
	})
}

func TestACreditCountsOnceAndOutlivesAPut(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		b.want(402, "POST /v1/reserve", acme("ai", tokens("150")))
		const put, credit = "PUT /v1/tenants/ai/acme/credits/order%2F1", `{"limit": "monthly", "amount": 50}`
		first := a.want(200, put, credit).Body.String()
		assert.Equal(t, first, b.want(200, put, credit).Body.String())
		assert.Equal(t, first, a.want(200, "PUT /v1/tenants/ai/acme", `{}`).Body.String())
		assert.EqualValues(t, 150, b.counter("ai", "monthly").Max)
		a.want(200, "DELETE /v1/tenants/ai/acme/credits/order%2F1", "")
		assert.EqualValues(t, 100, b.counter("ai", "monthly").Max)
	})
}

func TestChangesThatRaceAreAllKept(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		var changes sync.WaitGroup
		for i := range 12 {
			changes.Go(func() {
				w := []*replica{a, b}[i%2].send(fmt.Sprint("PUT /v1/tenants/ai/acme/credits/", i), `{"limit": "monthly", "amount": 1}`)
				assert.Equal(t, 200, w.Code, w.Body)
			})
		}
		changes.Wait()
		assert.Len(t, bodyOf[tenants.Record](t, a.want(200, "GET /v1/tenants/ai/acme", "")).Credits, 12)
	})
}

func TestResetAndPurgeTouchOnlyWhatTheyName(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		login, other := acme("shop", `"attributes": {"userName": "ann"}`), `{"namespace": "shop", "tenant": "acme2", "amount": 2}`
		a.want(200, "PUT /v1/tenants/shop/acme", `{"plan": "pro"}`)
		a.want(200, "POST /v1/spend", other)
		a.want(200, "POST /v1/spend", login)
		a.want(429, "POST /v1/spend", login)
		b.want(200, "POST /v1/reset", acme("shop", `"limit": "logins"`, `"variables": {"userName": "ann"}`))
		a.want(200, "POST /v1/spend", login)
		assert.EqualValues(t, 2, a.counter("shop", "requests").Used)

		b.want(200, "POST /v1/purge", acme("shop"))
		c := a.counter("shop", "requests")
		assert.Equal(t, []int64{0, 2}, []int64{c.Used, c.Max})
		a.want(429, "POST /v1/spend", other)
	})
}

func TestNothingThatWasPaidForCanLeaveRedis(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	store := onRedis(t, redis)
	start(t, Config{Store: store}).want(200, "PUT /v1/tenants/shop/acme", `{"plan": "pro"}`)
	assert.Equal(t, `{"plan":"pro"}`, redis.Do("GET", "rct1:{shop:acme}").Val())
	assert.EqualValues(t, -1, redis.Do("TTL", "rct1:{shop:acme}").Val())

	for policy, withCallback := range map[string]bool{"allkeys-lru": false, "volatile-lru": true} {
		require.NoError(t, redis.Do("CONFIG", "SET", "maxmemory-policy", policy).Err())
		_, err := New(t.Context(), Config{Store: store})
		require.ErrorContains(t, err, policy)
		_, err = New(t.Context(), Config{Store: store, Callback: "http://localhost/never-called"})
		assert.Equal(t, withCallback, err == nil, policy)
	}
}
