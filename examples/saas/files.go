package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"io"
	"net/http"

	"github.com/rediscaps/rediscaps"
)

type file struct {
	ID   string `json:"id"`
	Size int64  `json:"size"`
}

// charge is what the file costs: one of the files, and its bytes of the storage.
func (f file) charge(req rediscaps.Request) rediscaps.Request { return req.NFor(limitStorage, f.Size) }

// postFile runs behind the size limiter's middleware, which bounds the body. It
// reads first, so that it charges the bytes that came and not those declared.
func (s *service) postFile(w http.ResponseWriter, r *http.Request) error {
	content, err := io.ReadAll(r.Body)
	if errors.Is(err, rediscaps.ErrTooLarge) {
		return err
	}
	if err != nil {
		return problemf(http.StatusBadRequest, "The upload broke off after %d bytes.", len(content))
	}
	req, f := caller(r), file{ID: rand.Text(), Size: int64(len(content))}
	err = s.files.Do(r.Context(), f.charge(req), func(ctx context.Context) error {
		return s.db.change(ctx, `INSERT INTO files VALUES ($1, $2, $3, $4)`, req.Tenant(), f.ID, f.Size, content)
	})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, f)
	return nil
}

func (s *service) getFile(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	var content []byte
	row := s.db.QueryRowContext(r.Context(), `SELECT content FROM files WHERE tenant = $1 AND id = $2`, caller(r).Tenant(), id)
	if err := row.Scan(&content); err != nil {
		return orNotFound(err, "file", id)
	}
	// A browser must not run what a tenant uploaded.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = w.Write(content) // It fails only when the client has gone.
	return nil
}

func (s *service) deleteFile(w http.ResponseWriter, r *http.Request) error {
	ctx, req, f := r.Context(), caller(r), file{ID: r.PathValue("id")}
	// Of two deletes that race, only one gets the row and its size.
	err := s.db.transact(ctx, func(tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `DELETE FROM files WHERE tenant = $1 AND id = $2 RETURNING size`, req.Tenant(), f.ID).
			Scan(&f.Size)
	})
	if err != nil {
		return orNotFound(err, "file", f.ID)
	}
	_ = s.files.Release(ctx, f.charge(req))
	w.WriteHeader(http.StatusNoContent)
	return nil
}
