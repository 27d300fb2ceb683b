package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/rediscaps/rediscaps"
)

const maxCallbackBody = 64 << 10

// callback asks the user's service what its database has.
type callback struct {
	url    string
	client *http.Client
}

func newCallback(rawURL string) (*callback, error) {
	if u, err := url.Parse(rawURL); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
		return nil, errors.New("the callback must be an http:// or https:// URL") // The URL may have a password.
	}
	return &callback{url: rawURL, client: &http.Client{
		Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: 32, IdleConnTimeout: time.Minute},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

func (c *callback) count(ctx context.Context, key rediscaps.Key) (int64, error) {
	return c.spent(ctx, key, time.Time{}, time.Time{})
}

func (c *callback) spent(ctx context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
	question, err := json.Marshal(struct {
		Key   rediscaps.Key `json:"key"`
		Start time.Time     `json:"start,omitzero"`
		End   time.Time     `json:"end,omitzero"`
	}{key, start.UTC(), end.UTC()})
	if err != nil {
		return 0, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, bytes.NewReader(question))
	if err != nil {
		return 0, err
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header["Idempotency-Key"] = nil // It only reads, so net/http may send it again if an idle connection has closed.
	resp, err := c.client.Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err // without the URL, which may have a secret
	}
	if err != nil {
		return 0, fmt.Errorf("the callback does not answer: %w", err)
	}
	defer resp.Body.Close() //nolint:errcheck // It is only read.
	if resp.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("the callback answered with the status %d", resp.StatusCode)
	}
	var answer struct{ Count *amount }
	if json.NewDecoder(io.LimitReader(resp.Body, maxCallbackBody)).Decode(&answer) != nil || answer.Count == nil {
		return 0, errors.New(`the callback's answer is not {"count": n}, with a whole number that is not negative`)
	}
	return int64(*answer.Count), nil
}
