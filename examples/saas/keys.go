package main

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"net/http"
)

type apiKey struct {
	ID     string `json:"id"`
	Secret string `json:"secret"` // shown once; only its hash is stored
}

func (s *service) postKey(w http.ResponseWriter, r *http.Request) error {
	ctx, req := r.Context(), caller(r)
	user, _ := req.Attr(attrUser)
	key := apiKey{ID: rand.Text(), Secret: rand.Text()}
	hash := sha256.Sum256([]byte(key.Secret))
	err := s.keys.Do(ctx, req, func(ctx context.Context) error {
		return s.db.change(ctx, `INSERT INTO api_keys VALUES ($1, $2, $3, $4)`, req.Tenant(), user, key.ID, hash[:])
	})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, key)
	return nil
}

func (s *service) deleteKey(w http.ResponseWriter, r *http.Request) error {
	req, id := caller(r), r.PathValue("id")
	user, _ := req.Attr(attrUser)
	err := s.db.change(r.Context(), `DELETE FROM api_keys WHERE tenant = $1 AND owner = $2 AND id = $3`, req.Tenant(), user, id)
	if err != nil {
		return orNotFound(err, "key", id)
	}
	_ = s.keys.Release(r.Context(), req)
	w.WriteHeader(http.StatusNoContent)
	return nil
}
