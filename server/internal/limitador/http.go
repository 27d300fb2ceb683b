package limitador

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/rls"
	"github.com/rediscaps/rediscaps/server/internal/serve"
)

//go:embed openapi.json
var openAPI []byte

func (s *service) routes(status *reloadStatus) map[string]http.HandlerFunc {
	return map[string]http.HandlerFunc{
		"POST /check_and_report":    posted(s.serveCheckAndReport),
		"POST /check":               posted(s.serveCheck),
		"POST /report":              posted(s.serveReport),
		"GET /limits/{namespace}":   s.serveLimits,
		"GET /counters/{namespace}": s.serveCounters,
		"GET /status":               func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, http.StatusOK, status) },
		"GET /api/spec":             func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, http.StatusOK, json.RawMessage(openAPI)) },
		"GET /metrics":              serve.Metrics(s.metrics).ServeHTTP,
		"GET /healthz":              serve.Healthy,
		"GET /readyz":               serve.Ready(s.store.Ready),
	}
}

func (s *service) httpHandler(status *reloadStatus) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/", http.NotFound) // also for a wrong method
	for pattern, handler := range s.routes(status) {
		mux.HandleFunc(pattern, handler)
	}
	return mux
}

// body is that of every POST.
type body struct {
	call
	withHeaders bool
}

func posted(handle func(http.ResponseWriter, *http.Request, *body)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		b, err := readBody(r)
		if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
			writeText(w, http.StatusRequestEntityTooLarge, fmt.Sprintf("the body has more than %d bytes", tooLarge.Limit))
		} else if err != nil {
			writeText(w, http.StatusBadRequest, err.Error())
		} else {
			handle(w, r, b)
		}
	}
}

func readBody(r *http.Request) (*body, error) {
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if !strings.HasSuffix(kind, "/json") && !strings.HasSuffix(kind, "+json") {
		return nil, errors.New("the Content-Type must be application/json")
	}
	data, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, err
	} else if !utf8.Valid(data) { // The decoder would make different values the same.
		return nil, errors.New("the body is not UTF-8")
	}
	var fields map[string]json.RawMessage // A struct would match its fields in any case.
	if err := json.Unmarshal(data, &fields); err != nil {
		if _, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("the body is not JSON: %w", err)
		}
		return nil, errors.New("the body must be a JSON object")
	}

	b := new(body)
	var values map[string]*string
	var headers string
	if err := cmp.Or(
		readField(fields, "namespace", "a string", true, &b.namespace),
		readField(fields, "values", "an object of strings", true, &values),
		readField(fields, "delta", "a whole number from 0 to 2^64-1", true, &b.delta),
		readField(fields, "response_headers", "a string", false, &headers),
	); err != nil {
		return nil, err
	}
	descriptor := new(rls.Descriptor)
	for key, value := range values {
		if value == nil {
			return nil, errors.New(`the field "values" must be an object of strings`)
		}
		descriptor.Entries = append(descriptor.Entries, &commonv3.RateLimitDescriptor_Entry{Key: key, Value: *value})
	}
	b.input.Descriptors, b.withHeaders = []*rls.Descriptor{descriptor}, headers == "DraftVersion03"
	return b, nil
}

func readField[T any](fields map[string]json.RawMessage, name, kind string, required bool, into *T) error {
	raw, ok := fields[name]
	switch absent := !ok || string(raw) == "null"; {
	case absent && required:
		return fmt.Errorf("the field %q is missing", name)
	case !absent && json.Unmarshal(raw, into) != nil:
		return fmt.Errorf("the field %q must be %s", name, kind)
	}
	return nil
}

func (s *service) serveCheckAndReport(w http.ResponseWriter, r *http.Request, b *body) {
	decision, err := s.checkAndReport(r.Context(), &b.call, b.withHeaders)
	for _, header := range decision.Headers {
		w.Header().Set(header.Key, header.Value)
	}
	switch {
	case errors.Is(err, rediscaps.ErrInvalid):
		writeError(w, err)
	case err != nil:
		writeJSON(w, http.StatusInternalServerError, nil)
	case decision.OverLimit:
		writeJSON(w, http.StatusTooManyRequests, nil)
	default:
		writeJSON(w, http.StatusOK, nil)
	}
}

func (s *service) serveCheck(w http.ResponseWriter, r *http.Request, b *body) {
	if refusing, err := s.check(r.Context(), &b.call); err != nil {
		writeError(w, err)
	} else if refusing != nil {
		writeText(w, http.StatusTooManyRequests, "Too many requests")
	} else {
		writeJSON(w, http.StatusOK, nil)
	}
}

func (s *service) serveReport(w http.ResponseWriter, r *http.Request, b *body) {
	if _, err := s.report(r.Context(), &b.call); err != nil {
		writeError(w, err)
	} else {
		writeJSON(w, http.StatusOK, nil)
	}
}

func (s *service) serveLimits(w http.ResponseWriter, r *http.Request) {
	list := []*limits.Limit{}
	if ns := s.namespace(r.PathValue("namespace")); ns != nil {
		list = ns.limits
	}
	writeJSON(w, http.StatusOK, list)
}

type counterJSON struct {
	Limit     *limits.Limit     `json:"limit"`
	Variables map[string]string `json:"set_variables"`
	Remaining uint64            `json:"remaining"`
	ExpiresIn int64             `json:"expires_in_seconds"`
}

func (s *service) serveCounters(w http.ResponseWriter, r *http.Request) {
	list, seen := []counterJSON{}, map[rediscaps.Key]bool{} // A scan can give a key twice.
	if ns := s.namespace(r.PathValue("namespace")); ns != nil {
		for stored, err := range ns.windows.ListTenant(r.Context(), tenant) {
			if err != nil {
				writeError(w, err)
				return
			}
			if limit := ns.limit(stored.Key.Limit); limit != nil && !seen[stored.Key] {
				c := counter{limit: limit, values: stored.Key.Value(limit.Identity), used: unsigned(stored.Used)}
				list = append(list, counterJSON{limit, limit.Values(c.values), c.remaining(), int64(stored.ResetsIn / time.Second)})
				seen[stored.Key] = true
			}
		}
	}
	writeJSON(w, http.StatusOK, list)
}

// writeError explains only the client's own mistakes. The limiters log the rest.
func writeError(w http.ResponseWriter, err error) {
	if errors.Is(err, rediscaps.ErrInvalid) {
		writeText(w, http.StatusBadRequest, err.Error())
	} else {
		writeText(w, http.StatusInternalServerError, "Internal server error")
	}
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	data, err := json.Marshal(value)
	if err != nil {
		writeError(w, err)
		return
	}
	write(w, status, "application/json", data)
}

func writeText(w http.ResponseWriter, status int, text string) {
	write(w, status, "text/plain; charset=utf-8", []byte(text))
}

func write(w http.ResponseWriter, status int, contentType string, data []byte) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(data)
}
