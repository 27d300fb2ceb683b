// Quickstart runs a small HTTP service on all three stores, sends it requests,
// prints the answers and exits. The service is in service.go.
//
// It needs no server. With -redis it uses yours, and touches only keys of its
// own, which expire.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

func main() {
	url := flag.String("redis", "", "the `URL` of a Redis, such as redis://localhost:6379 (default: an embedded one)")
	flag.Parse()
	log.SetFlags(0)
	if err := run(os.Stdout, *url); err != nil {
		log.Fatal("quickstart: ", err)
	}
}

func run(out io.Writer, url string) error {
	if url == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return err
		}
		defer embedded.Close()
		url = "redis://" + embedded.Addr()
	}
	options, err := redis.ParseURL(url)
	if err != nil {
		return err
	}
	toRedis := new(cable)
	options.Limiter = toRedis
	rdb := redis.NewClient(options)
	defer func() { _ = rdb.Close() }()
	if err := rdb.Ping(context.Background()).Err(); err != nil {
		return fmt.Errorf("cannot use Redis at %s: %w", options.Addr, err)
	}

	// The database starts empty on each run, so the namespace must too.
	db := &database{notes: make(map[string]map[string]string)}
	handler, err := newService(rdb, rediscaps.Namespace("quickstart-"+rand.Text()), db)
	if err != nil {
		return err
	}
	server := httptest.NewServer(handler)
	defer server.Close()
	t := &tour{out: out, server: server}

	t.say("CountLimiter: a tenant may have two notes.")
	t.send("POST", "/acme/notes", "buy milk")
	t.send("POST", "/acme/notes", "call Ann")
	t.send("POST", "/acme/notes", "one too many")

	t.say("\nA delete frees a slot.")
	t.send("DELETE", "/acme/notes/1", "")
	t.send("POST", "/acme/notes", "buy bread")

	t.say("\nSizeLimiter: a note may have 20 bytes.")
	t.send("POST", "/globex/notes", "a note that goes on and on")

	t.say("\nHashStore: the second read comes from the cache.")
	t.send("GET", "/acme/notes/2", "")
	t.send("GET", "/acme/notes/2", "")
	t.say(fmt.Sprint("  database reads: ", db.reads.Load()))

	t.say("\nRedis is down: the database decides, and the limit holds.")
	toRedis.cut.Store(true)
	t.send("POST", "/acme/notes", "still too many")
	t.send("POST", "/globex/notes", "hello")
	t.send("GET", "/acme/notes/2", "")

	t.say("\nThe database is down too: nothing gets in unchecked.")
	db.down.Store(true)
	t.send("POST", "/globex/notes", "anyone there?")
	return t.err
}

// tour prints requests and their answers, and keeps the first error.
type tour struct {
	out    io.Writer
	server *httptest.Server
	err    error
}

func (t *tour) say(line string) {
	if t.err == nil {
		_, t.err = fmt.Fprintln(t.out, strings.TrimRight(line, " "))
	}
}

func (t *tour) send(method, path, body string) {
	status, text, err := t.fetch(method, path, body)
	if err != nil && t.err == nil {
		t.err = err
	}
	t.say(fmt.Sprintf("  %-6s %-14s %d %s", method, path, status, text))
}

func (t *tour) fetch(method, path, body string) (status int, text string, err error) {
	request, err := http.NewRequest(method, t.server.URL+path, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	response, err := t.server.Client().Do(request)
	if err != nil {
		return 0, "", err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	var problem struct{ Title, Detail string }
	if json.Unmarshal(answer, &problem) == nil {
		return response.StatusCode, cmp.Or(problem.Detail, problem.Title), err
	}
	return response.StatusCode, string(answer), err
}
