package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"net/http"

	"github.com/rediscaps/rediscaps"
)

type project struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

var errProjectExists = errors.New("the project exists")

// postProject knows nothing of limits: the middleware has taken its slot.
func (s *service) postProject(w http.ResponseWriter, r *http.Request) error {
	name, err := readName(r, "name")
	if err != nil {
		return err
	}
	p := project{ID: rand.Text(), Name: name}
	if err := s.insertProject(r.Context(), caller(r).Tenant(), p); err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, p)
	return nil
}

// insertProject is a whole transaction, so it goes inside a reservation.
func (s *service) insertProject(ctx context.Context, tenant string, p project) error {
	return s.db.transact(ctx, func(tx *sql.Tx) error {
		err := changeIn(ctx, tx, `INSERT INTO projects VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`, tenant, p.ID, p.Name)
		if errors.Is(err, sql.ErrNoRows) {
			return errProjectExists
		}
		if err != nil {
			return err
		}
		return changeIn(ctx, tx, `INSERT INTO audit_log (tenant, entry) VALUES ($1, $2)`,
			tenant, fmt.Sprintf("created project %q", p.ID))
	})
}

// putProject creates or renames a project. Only a create needs a slot, so a
// repeated PUT succeeds at the limit, where the middleware would refuse it.
func (s *service) putProject(w http.ResponseWriter, r *http.Request) error {
	name, err := readName(r, "name")
	if err != nil {
		return err
	}
	p := project{ID: r.PathValue("id"), Name: name}
	status, err := s.upsertProject(r.Context(), caller(r), p)
	if err != nil {
		return err
	}
	writeJSON(w, status, p)
	return nil
}

func (s *service) upsertProject(ctx context.Context, req rediscaps.Request, p project) (status int, err error) {
	if err := s.renameProject(ctx, req.Tenant(), p); !errors.Is(err, sql.ErrNoRows) {
		return http.StatusOK, err
	}
	createErr := s.projects.Do(ctx, req, func(ctx context.Context) error { return s.insertProject(ctx, req.Tenant(), p) })
	lostRace := errors.Is(createErr, errProjectExists)
	if !lostRace && !errors.Is(createErr, rediscaps.ErrLimitExceeded) {
		return http.StatusCreated, createErr
	}
	// A twin of this request may have made the project meanwhile, even in the last slot.
	if err := s.renameProject(ctx, req.Tenant(), p); !errors.Is(err, sql.ErrNoRows) {
		return http.StatusOK, err
	}
	if lostRace {
		return 0, problemf(http.StatusConflict, "The project %q was created and deleted meanwhile.", p.ID)
	}
	return 0, createErr
}

func (s *service) renameProject(ctx context.Context, tenant string, p project) error {
	if err := s.db.change(ctx, `UPDATE projects SET name = $3 WHERE tenant = $1 AND id = $2`, tenant, p.ID, p.Name); err != nil {
		return err
	}
	_ = s.projectCache.Delete(ctx, tenant, p.ID) // Unlike Set, this is right in any order.
	return nil
}

func (s *service) getProject(w http.ResponseWriter, r *http.Request) error {
	tenant, id := caller(r).Tenant(), r.PathValue("id")
	p, err := s.projectCache.GetOrLoad(r.Context(), tenant, id, func(ctx context.Context) (p project, err error) {
		err = s.db.QueryRowContext(ctx, `SELECT id, name FROM projects WHERE tenant = $1 AND id = $2`, tenant, id).
			Scan(&p.ID, &p.Name)
		return p, orNotFound(err, "project", id)
	})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, p)
	return nil
}

func (s *service) deleteProject(w http.ResponseWriter, r *http.Request) error {
	ctx, req, id := r.Context(), caller(r), r.PathValue("id")
	if err := s.db.change(ctx, `DELETE FROM projects WHERE tenant = $1 AND id = $2`, req.Tenant(), id); err != nil {
		return orNotFound(err, "project", id) // Nothing was deleted, so nothing is released.
	}
	_ = s.projects.Release(ctx, req)
	_ = s.projectCache.Delete(ctx, req.Tenant(), id)
	w.WriteHeader(http.StatusNoContent)
	return nil
}
