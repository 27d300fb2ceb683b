package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	maxBodyBytes     = 64 << 10
	defaultMaxTokens = 100
	mostMaxTokens    = 4096

	// maxWait is how long a request waits for a stream to end, or for room in a minute.
	maxWait = 2 * time.Second
)

type completion struct {
	Prompt    string `json:"prompt"`
	MaxTokens int64  `json:"max_tokens"`
}

// promptTokens takes each word for a token.
func (c completion) promptTokens() int64 { return int64(len(strings.Fields(c.Prompt))) }

// postCompletion reserves the prompt and a first token, and then streams the answer.
func (g *gateway) postCompletion(w http.ResponseWriter, r *http.Request) {
	c, err := readCompletion(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if err != nil {
		writeBadRequest(w, err)
		return
	}
	req := rediscaps.For(r.PathValue("tenant")).NFor(unitTokens, c.promptTokens()+1).Wait(maxWait)
	if keys := r.Header.Values("Idempotency-Key"); len(keys) > 0 {
		req = req.ID(keys[0]) // A repeat is a 409, and does not run the model.
	}

	// The middleware goes on here, since the estimate needs the body. Do would
	// serve too, but it sets no RateLimit headers.
	limit := g.limiter.Middleware(func(*http.Request) (rediscaps.Request, error) { return req, nil })
	limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { g.stream(w, r, c) })).ServeHTTP(w, r)
}

// stream sends the answer as server-sent events. It asks for each token before it sends
// it, so the stream stops at a limit, and what it has used is charged however it ends.
func (g *gateway) stream(w http.ResponseWriter, r *http.Request, c completion) {
	ctx, used := r.Context(), int64(0)
	// The record is what the budget goes on from if Redis loses its data.
	defer func() { g.db.recordUsage(r.PathValue("tenant"), used) }()
	use := func(tokens int64) error {
		err := g.limiter.Use(ctx, unitTokens, tokens)
		if err == nil {
			used += tokens
		}
		return err
	}
	stop := func(err error) {
		text := "The answer was cut short."
		if errors.Is(err, rediscaps.ErrLimitExceeded) {
			text = rediscaps.Explain(err)
		}
		_ = sendEvent(w, event{Error: text, Used: used}) // The client may have gone.
	}

	w.Header().Set("Content-Type", "text/event-stream")
	if err := use(c.promptTokens()); err != nil {
		stop(err)
		return
	}
	// The model stops when ctx ends: the client has hung up, or the stream's slot is lost.
	for token, err := range g.model(ctx, c) {
		if err == nil {
			err = use(1)
		}
		if err != nil {
			stop(err)
			return
		}
		if sendEvent(w, event{Token: token}) != nil {
			return
		}
	}
	_ = sendEvent(w, event{Done: true, Used: used})
}

// event is a token, or the end of the stream with what it has cost.
type event struct {
	Token string `json:"token,omitempty"`
	Done  bool   `json:"done,omitempty"`
	Error string `json:"error,omitempty"`
	Used  int64  `json:"tokens_used,omitempty"`
}

func sendEvent(w http.ResponseWriter, e event) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintf(w, "data: %s\n\n", data); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}

func readCompletion(body io.Reader) (completion, error) {
	c := completion{MaxTokens: defaultMaxTokens}
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&c); err != nil {
		return c, fmt.Errorf(`the body must be JSON such as {"prompt": "hello", "max_tokens": 50}: %w`, err)
	}
	switch _, err := decoder.Token(); {
	case !errors.Is(err, io.EOF):
		return c, errors.New("the body must be one JSON object, with nothing after it")
	case c.promptTokens() == 0:
		return c, errors.New("the prompt is empty")
	case c.MaxTokens < 1 || c.MaxTokens > mostMaxTokens:
		return c, fmt.Errorf("max_tokens is %d, and must be from 1 to %d", c.MaxTokens, mostMaxTokens)
	}
	return c, nil
}

// writeBadRequest answers in the form of RFC 9457, as rediscaps does.
func writeBadRequest(w http.ResponseWriter, err error) {
	status := http.StatusBadRequest
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		status = http.StatusRequestEntityTooLarge
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"title": http.StatusText(status), "status": status, "detail": err.Error()})
}
