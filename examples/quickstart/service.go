package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// timeout is how long Redis may take. The default suits one that is close by.
const timeout = 10 * time.Second

// service stores notes: two for each tenant, of up to 20 bytes.
type service struct {
	db    *database
	count *rediscaps.CountLimiter
	cache *rediscaps.HashStore[string]
}

func newService(rdb redis.UniversalClient, namespace rediscaps.Namespace, db *database) (http.Handler, error) {
	count, countErr := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: namespace, Name: "notes", Max: 2}},
		Counter: func(_ context.Context, key rediscaps.Key) (int64, error) { return db.count(key.Tenant) },
		Timeout: timeout,
	})
	size, sizeErr := rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: namespace, Name: "note size", Max: 20}},
	})
	cache, cacheErr := rediscaps.NewHashStore[string](rdb, rediscaps.HashConfig{
		Namespace: namespace, Name: "notes", TTL: time.Hour, Timeout: timeout,
	})
	if err := errors.Join(countErr, sizeErr, cacheErr); err != nil {
		return nil, err
	}

	s := &service{db: db, count: count, cache: cache}
	mux := http.NewServeMux()
	mux.Handle("POST /{tenant}/notes", size.Middleware(tenantOf)(count.Middleware(tenantOf)(http.HandlerFunc(s.create))))
	mux.HandleFunc("GET /{tenant}/notes/{id}", s.get)
	mux.HandleFunc("DELETE /{tenant}/notes/{id}", s.delete)
	return mux, nil
}

// tenantOf would, in a real service, take the tenant from the credentials.
func tenantOf(r *http.Request) (rediscaps.Request, error) {
	return rediscaps.For(r.PathValue("tenant")), nil
}

// create knows nothing of limits. It runs only if the tenant has room.
func (s *service) create(w http.ResponseWriter, r *http.Request) {
	text, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, "the upload failed", http.StatusBadRequest)
		return
	}
	id := s.db.insert(r.PathValue("tenant"), string(text))
	reply(w, http.StatusCreated, "note "+id)
}

func (s *service) get(w http.ResponseWriter, r *http.Request) {
	tenant, id := r.PathValue("tenant"), r.PathValue("id")
	text, err := s.cache.GetOrLoad(r.Context(), tenant, id, func(context.Context) (string, error) {
		return s.db.read(tenant, id)
	})
	switch {
	case errors.Is(err, rediscaps.ErrNotFound):
		reply(w, http.StatusNotFound, "no such note")
	case err != nil:
		rediscaps.WriteError(w, r, err)
	default:
		reply(w, http.StatusOK, text)
	}
}

// delete tells the stores after the database.
func (s *service) delete(w http.ResponseWriter, r *http.Request) {
	ctx, tenant, id := r.Context(), r.PathValue("tenant"), r.PathValue("id")
	s.db.delete(tenant, id)
	if err := errors.Join(s.count.Release(ctx, rediscaps.For(tenant)), s.cache.Delete(ctx, tenant, id)); err != nil {
		rediscaps.WriteError(w, r, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

func reply(w http.ResponseWriter, status int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, text) //nolint:gosec // it is served as plain text
}
