package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/rediscaps/rediscaps"
)

const (
	maxNameLength = 200
	maxJSONLength = 4096
)

type (
	handler      func(http.ResponseWriter, *http.Request) error
	errorHandler func(http.ResponseWriter, *http.Request, error)
)

// problem is an error that is fit to show to a client, in the form of RFC 9457.
type problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

func problemf(status int, format string, args ...any) error {
	return &problem{Title: http.StatusText(status), Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (p *problem) Error() string { return p.Detail }

// HTTPStatus tells rediscaps that a callback's 404 is an answer and no outage.
func (p *problem) HTTPStatus() int { return p.Status }

// orNotFound turns [sql.ErrNoRows] into a 404, and leaves other errors alone.
func orNotFound(err error, kind, name string) error {
	if errors.Is(err, sql.ErrNoRows) {
		return problemf(http.StatusNotFound, "There is no %s %q.", kind, name)
	}
	return err
}

func (s *service) serve(h handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := h(w, r); err != nil {
			s.writeError(w, r, err)
		}
	})
}

func (s *service) writeError(w http.ResponseWriter, r *http.Request, err error) {
	if p, ok := errors.AsType[*problem](err); ok {
		w.Header().Set("Content-Type", "application/problem+json")
		writeJSON(w, p.Status, p)
		return
	}
	if rediscaps.StatusCode(err) == http.StatusInternalServerError && !errors.Is(err, context.Canceled) {
		s.log.ErrorContext(r.Context(), "request failed", "route", r.Pattern, "error", err)
	}
	rediscaps.WriteError(w, r, err)
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	if w.Header().Get("Content-Type") == "" {
		w.Header().Set("Content-Type", "application/json")
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only when the client has gone.
}

// checkPath keeps names that the database cannot store from the limiters, whose
// callbacks would fail on them and so answer a bad request with a 503.
func (s *service) checkPath(next http.Handler) http.Handler {
	return s.serve(func(w http.ResponseWriter, r *http.Request) error {
		for _, part := range []string{"tenant", "user", "id"} {
			if value := r.PathValue(part); value != "" {
				if err := checkName(part, value); err != nil {
					return err
				}
			}
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

func checkName(what, name string) error {
	if name == "" || len(name) > maxNameLength || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return problemf(http.StatusBadRequest,
			"The %s must be 1 to %d bytes of UTF-8, without control characters.", what, maxNameLength)
	}
	return nil
}

// readName reads a body that is a JSON object with one member, a name.
func readName(r *http.Request, member string) (string, error) {
	body, err := io.ReadAll(io.LimitReader(r.Body, maxJSONLength+1))
	if len(body) > maxJSONLength {
		return "", problemf(http.StatusRequestEntityTooLarge, "The body is longer than %d bytes.", maxJSONLength)
	}
	var object map[string]string
	// encoding/json would replace bytes that are not UTF-8.
	if err != nil || !utf8.Valid(body) || json.Unmarshal(body, &object) != nil || len(object) != 1 {
		return "", problemf(http.StatusBadRequest, `The body must be JSON of the form {%q: "text"}.`, member)
	}
	return object[member], checkName(member, object[member])
}
