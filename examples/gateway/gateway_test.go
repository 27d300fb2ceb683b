package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// fixture is a gateway with the sample tenants.
type fixture struct {
	*gateway
	t    *testing.T
	logs strings.Builder
}

func newFixture(t *testing.T, rdb *redis.Client, model model) *fixture {
	t.Helper()
	db, err := sampleDatabase()
	require.NoError(t, err)
	f := &fixture{t: t}
	f.gateway, err = newGateway(db, rdb, model, slog.New(slog.NewTextHandler(&f.logs, nil)))
	require.NoError(t, err)
	return f
}

// onFakeClock runs a test with no Redis, from 10 February 2027.
func onFakeClock(t *testing.T, test func(t *testing.T, f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		sleepUntil("2027-02-10T12:00:00Z")
		test(t, newFixture(t, nil, fakeModel))
	})
}

func at(text string) time.Time {
	moment, _ := time.Parse(time.RFC3339, text)
	return moment
}

func sleepUntil(text string) { time.Sleep(time.Until(at(text))) }

func (f *fixture) send(method, path, body string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	f.routes().ServeHTTP(response, httptest.NewRequest(method, path, strings.NewReader(body)))
	return response
}

// complete sends a prompt of one token.
func (f *fixture) complete(tenant string, maxTokens int) *httptest.ResponseRecorder {
	return f.send(http.MethodPost, "/"+tenant+"/completions", fmt.Sprintf(`{"prompt": "hi", "max_tokens": %d}`, maxTokens))
}

func (f *fixture) mustComplete(tenant string, maxTokens int) {
	f.t.Helper()
	require.Contains(f.t, f.complete(tenant, maxTokens).Body.String(), `"done":true`)
}

func (f *fixture) usage(tenant string) (page usagePage) {
	f.t.Helper()
	response := f.send(http.MethodGet, "/"+tenant+"/usage", "")
	require.Equal(f.t, http.StatusOK, response.Code, response.Body)
	require.NoError(f.t, json.Unmarshal(response.Body.Bytes(), &page))
	return page
}

func assertRefused(t *testing.T, response *httptest.ResponseRecorder, status int, limit string) {
	t.Helper()
	assert.Equal(t, status, response.Code)
	assert.Contains(t, response.Body.String(), `"`+limit+`"`)
}

func TestACallIsChargedWhatItUsed(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		response := f.complete("acme", 4000)
		assert.Equal(t, 60, strings.Count(response.Body.String(), `data: {"token":"hi"}`+"\n\n"))
		assert.Contains(t, response.Body.String(), `{"done":true,"tokens_used":61}`)
		assert.Equal(t, "59", response.Header().Get("RateLimit-Remaining"))

		f.mustComplete("acme", 4000)
		assert.Equal(t, usagePage{Limits: map[string]usage{
			limitRequests: {Used: 2, Max: 60},
			limitTokens:   {Used: 122, Max: 5000},
			limitStreams:  {Max: 3},
			limitBudget:   {Used: 122, Max: 1_000_000, RenewsAt: at("2027-02-28T08:30:00Z")},
		}}, f.usage("acme"))
	})
}

func TestAStreamStopsAtTheBudget(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		f.mustComplete("trial", 60)
		f.mustComplete("trial", 60)
		answer := f.complete("trial", 60).Body.String()
		assert.Equal(t, 27, strings.Count(answer, `{"token":"hi"}`))
		assert.Regexp(t, `"error":".*`+limitBudget+`.*","tokens_used":28}\n\n$`, answer)
		assert.EqualValues(t, 150, f.usage("trial").Limits[limitBudget].Used)
	})
}

func TestARetryWithItsIdempotencyKeyIsChargedOnce(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		send := func(key string) *httptest.ResponseRecorder {
			request := httptest.NewRequest(http.MethodPost, "/acme/completions", strings.NewReader(`{"prompt": "hi"}`))
			request.Header.Set("Idempotency-Key", key)
			response := httptest.NewRecorder()
			f.routes().ServeHTTP(response, request)
			return response
		}
		var first sync.WaitGroup
		first.Go(func() { assert.Equal(t, http.StatusOK, send("a").Code) })
		synctest.Wait()
		assert.Contains(t, send("a").Body.String(), `"running":true`)
		first.Wait()
		repeat := send("a")
		assert.Equal(t, http.StatusConflict, repeat.Code)
		assert.Contains(t, repeat.Body.String(), `"running":false`)
		assert.Equal(t, http.StatusBadRequest, send("").Code)
		assert.Equal(t, http.StatusOK, send("b").Code)
		assert.EqualValues(t, 2*61, f.usage("acme").Limits[limitBudget].Used)
	})
}

func TestRequestsAMinute(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		for range 10 {
			f.mustComplete("trial", 1)
		}
		refusal := f.complete("trial", 1)
		assertRefused(t, refusal, http.StatusTooManyRequests, limitRequests)
		f.mustComplete("acme", 1)

		wait, err := time.ParseDuration(refusal.Header().Get("Retry-After") + "s")
		require.NoError(t, err)
		time.Sleep(wait)
		f.mustComplete("trial", 1)
	})
}

func TestTokensAMinute(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		long := `{"prompt": "` + strings.Repeat("word ", 3000) + `"}`
		require.Equal(t, http.StatusOK, f.send(http.MethodPost, "/acme/completions", long).Code)
		assertRefused(t, f.send(http.MethodPost, "/acme/completions", long), http.StatusTooManyRequests, limitTokens)
		time.Sleep(time.Minute)
		assert.Equal(t, http.StatusOK, f.send(http.MethodPost, "/acme/completions", long).Code)
	})
}

func TestAFourthStreamWaitsForItsTurn(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		var running sync.WaitGroup
		for range 3 {
			running.Go(func() { assert.Equal(t, http.StatusOK, f.complete("acme", 100).Code) })
		}
		synctest.Wait()
		page := f.usage("acme")
		assert.EqualValues(t, 3, page.Limits[limitStreams].Used)
		assert.EqualValues(t, 6, page.Limits[limitBudget].Reserved)

		// The streams take 3 s, so one wait of 2 s is too short and the next is enough.
		assertRefused(t, f.complete("acme", 1), http.StatusTooManyRequests, limitStreams)
		f.mustComplete("acme", 1)
		running.Wait()
		assert.EqualValues(t, 4, f.usage("acme").Limits[limitRequests].Used, "a refusal costs nothing")
	})
}

func TestTheBudgetRenewsOnTheSubscriptionsDate(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		f.mustComplete("trial", 60)
		f.mustComplete("trial", 60)
		f.mustComplete("trial", 27)
		refusal := f.complete("trial", 60)
		assertRefused(t, refusal, http.StatusPaymentRequired, limitBudget)
		assert.Contains(t, refusal.Body.String(), "2027-02-12T00:00:00Z")

		sleepUntil("2027-02-11T23:59:00Z")
		assertRefused(t, f.complete("trial", 60), http.StatusPaymentRequired, limitBudget)
		sleepUntil("2027-02-12T00:00:00Z")
		f.mustComplete("trial", 60)
		assert.EqualValues(t, 61, f.usage("trial").Limits[limitBudget].Used)

		sleepUntil("2027-03-01T00:00:00Z")
		assert.Equal(t, at("2027-03-31T07:30:00Z"), f.usage("acme").Limits[limitBudget].RenewsAt, "9:30 in Berlin's summer time")
	})
}

func TestTheWarningGoesByRealUsageOnceAMonth(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f *fixture) {
		for month := 1; month <= 2; month++ {
			f.mustComplete("trial", 149)
			assert.Empty(t, f.usage("trial").Warning)
			f.mustComplete("trial", 60)
			f.mustComplete("trial", 5)
			assert.Contains(t, f.usage("trial").Warning, "122 of your 150 tokens")
			assert.Equal(t, month, strings.Count(f.logs.String(), "\n"), f.logs.String())
			time.Sleep(7 * 24 * time.Hour)
		}
	})
}

// shortModel gives five tokens at once, and then calls end for its error.
func shortModel(end func(context.Context) error) model {
	return func(ctx context.Context, _ completion) iter.Seq2[string, error] {
		return func(yield func(string, error) bool) {
			for range 5 {
				if !yield("token", nil) {
					return
				}
			}
			if err := end(ctx); err != nil {
				yield("", err)
			}
		}
	}
}

func TestAClientThatHangsUpPaysForWhatItGot(t *testing.T) {
	for name, rdb := range map[string]*redis.Client{"local": nil, "Redis": redistest.New(t).Client} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, rdb, shortModel(func(ctx context.Context) error {
				<-ctx.Done()
				return ctx.Err()
			}))
			server := httptest.NewServer(f.routes())
			response, err := server.Client().Post(server.URL+"/trial/completions", "", strings.NewReader(`{"prompt": "one two"}`))
			require.NoError(t, err)
			lines := bufio.NewScanner(response.Body)
			for range 2 * 5 { // An empty line ends each event.
				require.True(t, lines.Scan())
			}
			require.NoError(t, response.Body.Close())
			server.Close() // It waits for the handler.

			page := f.usage("trial")
			assert.EqualValues(t, 7, page.Limits[limitBudget].Used)
			assert.EqualValues(t, 7, page.Limits[limitTokens].Used)
			assert.Zero(t, page.Limits[limitBudget].Reserved)
			assert.Zero(t, page.Limits[limitStreams].Used)
		})
	}
}

func TestAModelThatFailsIsPaidForWhatItGave(t *testing.T) {
	f := newFixture(t, nil, shortModel(func(context.Context) error { return errors.New("out of GPUs") }))
	assert.Contains(t, f.complete("trial", 100).Body.String(), `{"error":"The answer was cut short.","tokens_used":6}`)
	assert.EqualValues(t, 6, f.usage("trial").Limits[limitBudget].Used)
}

func TestTheBudgetOutlivesALossOfRedisData(t *testing.T) {
	server := redistest.New(t)
	f := newFixture(t, server.Client, shortModel(func(context.Context) error { return nil }))
	body := `{"prompt": "` + strings.Repeat("word ", 120) + `", "max_tokens": 5}`
	require.Equal(t, http.StatusOK, f.send(http.MethodPost, "/trial/completions", body).Code)

	server.Flush()
	assertRefused(t, f.send(http.MethodPost, "/trial/completions", body), http.StatusPaymentRequired, limitBudget)
	f.mustComplete("trial", 24)
	assert.EqualValues(t, 131, f.usage("trial").Limits[limitBudget].Used)
	assert.Equal(t, 1, strings.Count(f.logs.String(), "near its budget"))

	server.SetDown(true)
	assert.Equal(t, http.StatusServiceUnavailable, f.complete("trial", 1).Code)
}

func TestBadRequestsAreNamedAndCostNothing(t *testing.T) {
	f := newFixture(t, nil, fakeModel)
	for body, cause := range map[string]string{
		`hello`:                                  "must be JSON",
		`{"prompt": "hi"} {"max_tokens": 5}`:     "one JSON object",
		`{"prompt": " "}`:                        "the prompt is empty",
		`{"prompt": "hi", "maxTokens": 5}`:       "maxTokens",
		`{"prompt": "hi", "max_tokens": -1}`:     "max_tokens is -1",
		`{"prompt": "hi", "max_tokens": 999999}`: "from 1 to 4096",
	} {
		response := f.send(http.MethodPost, "/acme/completions", body)
		assert.Equal(t, http.StatusBadRequest, response.Code, body)
		assert.Contains(t, response.Body.String(), cause)
	}
	assert.Equal(t, http.StatusRequestEntityTooLarge, f.send(http.MethodPost, "/acme/completions", strings.Repeat(" ", maxBodyBytes+1)).Code)
	assert.Equal(t, http.StatusNotFound, f.complete("nobody", 1).Code)
	assert.Equal(t, http.StatusNotFound, f.send(http.MethodGet, "/nobody/usage", "").Code)
	assert.Zero(t, f.usage("acme").Limits[limitRequests].Used)
}

func TestTheProgramRunsWithAndWithoutRedis(t *testing.T) {
	server := redistest.New(t)
	for _, url := range []string{"", "redis://" + server.Addr} {
		ctx, stop := context.WithCancel(t.Context())
		listening, ended := make(chan net.Addr), make(chan error, 1)
		go func() {
			defer close(listening)
			ended <- run(ctx, options{addr: "127.0.0.1:0", redis: url}, func(addr net.Addr) { listening <- addr })
		}()
		response, err := http.Post(fmt.Sprintf("http://%v/acme/completions", <-listening), "", strings.NewReader(`{"prompt": "hi", "max_tokens": 2}`))
		stop() // The stream in flight may finish.
		require.NoError(t, err)
		answer, err := io.ReadAll(response.Body)
		require.NoError(t, errors.Join(err, response.Body.Close(), <-ended))
		assert.Contains(t, string(answer), `{"done":true,"tokens_used":3}`)
		assert.Equal(t, url != "", server.Client.DBSize(t.Context()).Val() > 0)
	}
	assert.ErrorContains(t, run(t.Context(), options{redis: "http://127.0.0.1"}, nil), "-redis")
}
