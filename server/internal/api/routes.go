package api

import (
	"cmp"
	_ "embed"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/serve"
)

//go:embed openapi.json
var openAPI []byte

// handler writes a response, or else returns an error.
type handler func(http.ResponseWriter, *http.Request) error

type route struct {
	guard   guard
	methods map[string]handler
}

const anyMethod = "*"

func (s *Service) routes() map[string]route {
	post := func(g guard, h handler) route { return route{g, map[string]handler{http.MethodPost: h}} }
	get := func(g guard, h handler) route { return route{g, map[string]handler{http.MethodGet: h}} }
	return map[string]route{
		"/v1/spend":    post(forClients, s.withCall(chargeFields, s.spend)),
		"/v1/record":   post(forClients, s.withCall(chargeFields, s.record)),
		"/v1/release":  post(forClients, s.withCall(chargeFields, s.release)),
		"/v1/counters": post(forClients, s.withCall(chargeFields, s.counters)),
		"/v1/reserve":  post(forClients, s.withCall(reserveFields, s.reserve)),
		"/v1/commit":   post(forClients, s.withCall(endFields, s.commit)),
		"/v1/cancel":   post(forClients, s.withCall(endFields, s.cancel)),
		"/v1/extend":   post(forClients, s.withCall(extendFields, s.extend)),

		"/v1/auth/{namespace}": {forProxies, map[string]handler{anyMethod: s.auth}},

		"/v1/refund": post(forAdmins, s.withCall(chargeFields, s.refund)),
		"/v1/reset":  post(forAdmins, s.reset),
		"/v1/purge":  post(forAdmins, s.purge),
		"/v1/tenants/{namespace}/{tenant}": {forAdmins, map[string]handler{
			http.MethodGet:    s.withTenant(s.getTenant),
			http.MethodPut:    s.withTenant(s.setTenant),
			http.MethodPatch:  s.withTenant(s.setTenant),
			http.MethodDelete: s.withTenant(s.deleteTenant),
		}},
		"/v1/tenants/{namespace}/{tenant}/credits/{id}": {forAdmins, map[string]handler{
			http.MethodPut:    s.withTenant(s.putCredit),
			http.MethodDelete: s.withTenant(s.deleteCredit),
		}},
		"/v1/tenants/{namespace}/{tenant}/usage": get(forAdmins, s.withTenant(s.usage)),
		"/v1/namespaces/{namespace}/nearest":     get(forAdmins, s.nearest),

		"/healthz": get(forAnybody, plain(http.HandlerFunc(serve.Healthy))),
		"/readyz":  get(forAnybody, plain(serve.Ready(s.store.Ready))),
		"/metrics": get(forEitherToken, plain(serve.Metrics(s.metrics.requests, s.metrics.seconds, s.metrics.events))),
		"/openapi.json": get(forEitherToken, func(w http.ResponseWriter, _ *http.Request) error {
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(openAPI) // It fails only when the client has gone.
			return nil
		}),
	}
}

// Handler returns the HTTP API.
func (s *Service) Handler() http.Handler {
	mux := http.NewServeMux()
	for path, route := range s.routes() {
		mux.Handle(path, s.serve(path, route))
	}
	noRoute := s.serve("other", route{forAnybody, map[string]handler{anyMethod: func(_ http.ResponseWriter, r *http.Request) error {
		return problemf(http.StatusNotFound, "There is no route %s: /openapi.json lists them.", quote(r.URL.Path))
	}}})
	mux.Handle("/", noRoute)
	// A wildcard would not match the tenant "/", so the mux is given the path with its escapes.
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		escaped := *r
		escaped.URL = &url.URL{Path: r.URL.EscapedPath(), RawQuery: r.URL.RawQuery}
		if path.Clean(escaped.URL.Path) != escaped.URL.Path {
			// The mux would redirect it, and so make the deletion of a credit ".." that of its tenant.
			noRoute.ServeHTTP(w, &escaped)
			return
		}
		mux.ServeHTTP(w, &escaped)
	})
}

func pathValue(r *http.Request, name string) string {
	value, _ := url.PathUnescape(r.PathValue(name)) // It is from EscapedPath.
	return value
}

func (s *Service) serve(path string, route route) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		done, response := s.metrics.begin(path), &statusWriter{ResponseWriter: w}
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		err := s.access.check(r, route.guard)
		if err == nil {
			err = route.handle(response, r)
		} else if rediscaps.StatusCode(err) == http.StatusUnauthorized && route.guard != forProxies {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		if err != nil {
			s.log.failure(r.Context(), path, err)
			writeError(response, r, err)
		}
		done(cmp.Or(response.status, http.StatusOK))
	})
}

func (route route) handle(w http.ResponseWriter, r *http.Request) error {
	method := r.Method
	if method == http.MethodHead {
		method = http.MethodGet
	}
	for _, name := range []string{method, anyMethod} {
		if h, ok := route.methods[name]; ok {
			return h(w, r)
		}
	}
	allowed := strings.Join(slices.Sorted(maps.Keys(route.methods)), ", ")
	w.Header().Set("Allow", allowed)
	return problemf(http.StatusMethodNotAllowed, "This route takes %s.", allowed)
}

type statusWriter struct {
	http.ResponseWriter
	status int
}

func (w *statusWriter) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

type callHandler func(http.ResponseWriter, *http.Request, *call) error

// withCall reads the call from a body that may have the given fields.
func (s *Service) withCall(fields []string, h callHandler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		c, err := s.readCall(r, fields)
		if err != nil {
			return err
		}
		return h(w, r, c)
	}
}

// withTenant reads the call from the path.
func (s *Service) withTenant(h callHandler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		n, err := s.namespace(pathValue(r, "namespace"))
		if err := cmp.Or(err, checkID("tenant", pathValue(r, "tenant"))); err != nil {
			return err
		}
		return h(w, r, &call{namespace: n, tenant: pathValue(r, "tenant")})
	}
}

func plain(h http.Handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		h.ServeHTTP(w, r)
		return nil
	}
}
