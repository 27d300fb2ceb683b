package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/rediscaps/rediscaps/server/internal/api"
)

const clientTimeout = 2 * time.Minute

// members is a request's body.
type members map[string]any

// pathOf escapes each element, with the dots of one that would mean a directory.
func pathOf(elements ...string) (path string) {
	for _, element := range elements {
		if element = url.PathEscape(element); element == "." || element == ".." {
			element = strings.ReplaceAll(element, ".", "%2E")
		}
		path += "/" + element
	}
	return path
}

func tenantPath(args []string, more ...string) string {
	return "/v1/tenants" + pathOf(args[0], args[1]) + pathOf(more...)
}

// ask calls the server, and prints its answer as JSON or else with show.
func ask[T any](ctx context.Context, a *app, method, path string, body members, show func(T) error) error {
	data, err := a.send(ctx, method, path, body)
	if err != nil {
		return err
	}
	var answer T
	if err := json.Unmarshal(data, &answer); err != nil {
		return fmt.Errorf("the answer is not that of a rediscaps server, so check --server: %w", err)
	}
	if a.json {
		return printJSON(a.out, json.RawMessage(data))
	}
	return show(answer)
}

func (a *app) send(ctx context.Context, method, path string, body members) ([]byte, error) {
	req, err := a.newRequest(ctx, method, path, body)
	if err != nil {
		return nil, err
	}
	// A redirect would make a GET of a change, and that would seem to succeed.
	client := http.Client{Timeout: clientTimeout, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	resp, err := client.Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, fmt.Errorf("no answer from %s: %w\nStart it with rediscaps serve, or give its address with --server", req.URL.Host, failure.Err)
	} else if err != nil {
		return nil, err
	}
	defer resp.Body.Close() //nolint:errcheck // It is only read.
	data, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode == http.StatusOK {
		return data, err
	}
	var problem api.Problem
	if json.Unmarshal(data, &problem) != nil || problem.Detail == "" {
		return nil, fmt.Errorf("%s answered %s", req.URL.Host, resp.Status)
	} else if resp.StatusCode == http.StatusUnauthorized {
		problem.Detail += " Set that variable here too."
	}
	return nil, &problem
}

func (a *app) newRequest(ctx context.Context, method, path string, body members) (*http.Request, error) {
	if route, _, _ := strings.Cut(path, "?"); strings.Contains(route+"/", "//") {
		return nil, errors.New("a namespace, a tenant or an id is empty")
	}
	var data []byte
	if body != nil {
		var err error
		if data, err = json.Marshal(body); err != nil {
			return nil, err
		}
		if tenant, _ := body["tenant"].(string); !utf8.ValidString(tenant) { // JSON would make another tenant of it.
			return nil, errors.New("the tenant is not valid UTF-8")
		}
	}
	server := a.server
	if !strings.Contains(server, "://") {
		server = "http://" + server
	}
	req, err := http.NewRequestWithContext(ctx, method, strings.TrimRight(server, "/")+path, bytes.NewReader(data))
	if err != nil {
		return nil, fmt.Errorf("--server must be a URL such as http://%s", defaultListen)
	}
	req.Header.Set("Content-Type", "application/json")
	if token := strings.TrimSpace(cmp.Or(a.getenv(adminTokenVariable), a.getenv(tokenVariable))); token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	return req, nil
}
