package main

import (
	"context"
	"log/slog"
	"net/http"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

// service has the handlers.
//
// They drop the errors of Release, the refreshes and the cache's Delete. By then
// the write has landed, so the client must hear of success; the observer logs them.
type service struct {
	stores
	db  database
	rdb redis.UniversalClient
	log *slog.Logger
}

// newService follows the file of limits until ctx ends.
func newService(ctx context.Context, limitsFile string, db database, rdb redis.UniversalClient, log *slog.Logger) (http.Handler, error) {
	limits, err := capsfile.Load(limitsFile)
	if err != nil {
		return nil, err
	}
	sets, err := splitLimits(limits)
	if err != nil {
		return nil, err
	}
	measure, metrics, err := newMetrics()
	if err != nil {
		return nil, err
	}
	s := &service{db: db, rdb: rdb, log: log}
	s.stores, err = newStores(sets, db, rdb, rediscaps.Observers(measure, rediscaps.SlogObserver(log)), s.writeError)
	if err != nil {
		return nil, err
	}
	if err := capsfile.Watch(ctx, limitsFile, s.setLimits); err != nil {
		return nil, err
	}

	mux := http.NewServeMux()
	route := func(pattern string, h handler, limits ...func(http.Handler) http.Handler) {
		next := s.serve(h)
		for _, limit := range limits {
			next = limit(next)
		}
		mux.Handle(pattern, s.checkPath(next))
	}
	route("PUT /tenants/{tenant}", s.putTenant)
	route("DELETE /tenants/{tenant}", s.deleteTenant)
	route("GET /tenants/{tenant}/usage", s.getUsage)

	route("GET /tenants/{tenant}/projects", s.listProjects)
	route("POST /tenants/{tenant}/projects", s.postProject, s.projects.Middleware(requestOf))
	route("PUT /tenants/{tenant}/projects/{id}", s.putProject)
	route("GET /tenants/{tenant}/projects/{id}", s.getProject)
	route("DELETE /tenants/{tenant}/projects/{id}", s.deleteProject)

	route("GET /tenants/{tenant}/users/{user}/usage", s.getUsage)
	route("POST /tenants/{tenant}/users/{user}/keys", s.postKey)
	route("DELETE /tenants/{tenant}/users/{user}/keys/{id}", s.deleteKey)

	route("POST /tenants/{tenant}/files", s.postFile, s.uploads.Middleware(requestOf))
	route("GET /tenants/{tenant}/files/{id}", s.getFile)
	route("DELETE /tenants/{tenant}/files/{id}", s.deleteFile)

	route("POST /tenants/{tenant}/exports", s.postExport)
	route("PUT /tenants/{tenant}/top-ups/{id}", s.putTopUp)

	mux.Handle("GET /metrics", metrics)
	return mux, nil
}

// caller says who asks. This example believes the path: in your service, take
// the tenant and the user from authentication.
func caller(r *http.Request) rediscaps.Request {
	req := rediscaps.For(r.PathValue("tenant"))
	if user := r.PathValue("user"); user != "" {
		req = req.With(attrUser, user)
	}
	return req
}

func requestOf(r *http.Request) (rediscaps.Request, error) { return caller(r), nil }
