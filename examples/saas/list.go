package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
)

const pageSize = 50

type projectPage struct {
	Projects []project `json:"projects"`
	Next     string    `json:"next,omitempty"` // the value of "after" for the next page
}

// listProjects takes a page's ids from the database, and the projects from the cache.
func (s *service) listProjects(w http.ResponseWriter, r *http.Request) error {
	tenant, after := caller(r).Tenant(), r.URL.Query().Get("after")
	if after != "" {
		if err := checkName(`parameter "after"`, after); err != nil {
			return err
		}
	}
	ids, err := s.db.projectIDs(r.Context(), tenant, after)
	if err != nil {
		return err
	}
	byID, err := s.projectCache.GetOrLoadMany(r.Context(), tenant, ids, func(ctx context.Context, missing []string) (map[string]project, error) {
		return s.db.projects(ctx, tenant, missing)
	})
	if err != nil {
		return err
	}

	page := projectPage{Projects: []project{}}
	for _, id := range ids {
		if p, ok := byID[id]; ok { // It may have been deleted meanwhile.
			page.Projects = append(page.Projects, p)
		}
	}
	if len(ids) == pageSize {
		page.Next = ids[pageSize-1]
	}
	writeJSON(w, http.StatusOK, page)
	return nil
}

func (db database) projectIDs(ctx context.Context, tenant, after string) (ids []string, err error) {
	rows, err := db.QueryContext(ctx, `SELECT id FROM projects WHERE tenant = $1 AND id > $2 ORDER BY id LIMIT $3`, tenant, after, pageSize)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var id string
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, rows.Err()
}

func (db database) projects(ctx context.Context, tenant string, ids []string) (map[string]project, error) {
	// PostgreSQL alone would take "id = ANY($2)".
	args, placeholders := []any{tenant}, make([]string, len(ids))
	for i, id := range ids {
		args, placeholders[i] = append(args, id), fmt.Sprint("$", i+2)
	}
	rows, err := db.QueryContext(ctx, `SELECT id, name FROM projects WHERE tenant = $1 AND id IN (`+strings.Join(placeholders, ", ")+`)`, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	byID := make(map[string]project, len(ids))
	for rows.Next() {
		var p project
		if err := rows.Scan(&p.ID, &p.Name); err != nil {
			return nil, err
		}
		byID[p.ID] = p
	}
	return byID, rows.Err()
}
