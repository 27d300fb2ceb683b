// Package recipes has the code of docs/recipes.md, with a file for each job. It is
// to copy from, not to import. Its SQL is valid in both PostgreSQL and SQLite.
package recipes

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// shop is the service that the recipes are part of.
type shop struct {
	db  *sql.DB
	rdb redis.UniversalClient

	projects, files, machines *rediscaps.CountLimiter
	names                     *rediscaps.HashStore[string] // of projects, by id
}

func newShop(db *sql.DB, rdb redis.UniversalClient) (*shop, error) {
	s := &shop{db: db, rdb: rdb}
	var errs []error
	limiter := func(limits ...rediscaps.Limit) *rediscaps.CountLimiter {
		made, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{Limits: limits, Counter: s.count, MaxFunc: s.planLimit})
		errs = append(errs, err)
		return made
	}
	s.projects = limiter(rediscaps.Limit{Namespace: "shop", Name: "projects", Max: 3})
	s.machines = limiter(rediscaps.Limit{Namespace: "shop", Name: "machines", Max: 1})
	s.files = limiter(
		rediscaps.Limit{Namespace: "shop", Name: "bytes", Max: 1000},
		rediscaps.Limit{Namespace: "shop", Name: "files-per-project", Max: 2, Variables: []string{"project"}})

	var err error
	s.names, err = rediscaps.NewHashStore[string](rdb, rediscaps.HashConfig{Namespace: "shop", Name: "names", TTL: time.Hour})
	return s, errors.Join(append(errs, err)...)
}

var countQueries = map[string]string{
	"projects":          `SELECT count(*) FROM projects WHERE tenant = $1`,
	"machines":          `SELECT count(*) FROM machines WHERE tenant = $1 AND state <> 'failed'`,
	"bytes":             `SELECT CAST(coalesce(sum(size), 0) AS BIGINT) FROM files WHERE tenant = $1`,
	"files-per-project": `SELECT count(*) FROM files WHERE tenant = $1 AND project = $2`,
}

// count is the limiters' Counter.
func (s *shop) count(ctx context.Context, key rediscaps.Key) (n int64, err error) {
	args := []any{key.Tenant}
	if project, ok := key.Values()["project"]; ok {
		args = append(args, project)
	}
	err = s.db.QueryRowContext(ctx, countQueries[key.Limit], args...).Scan(&n)
	return n, err
}

// exec runs a statement in a transaction like createProject's, and returns how
// many rows it changed.
func (s *shop) exec(ctx context.Context, statement string, args ...any) (changed int64, err error) {
	tx, err := s.db.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return 0, err
	}
	defer func() { _ = tx.Rollback() }()
	result, err := tx.ExecContext(ctx, statement, args...)
	if err != nil {
		return 0, err
	}
	if changed, err = result.RowsAffected(); err != nil {
		return 0, err
	}
	return changed, tx.Commit()
}

// execOne is exec that fails with [sql.ErrNoRows] if no row was changed.
func (s *shop) execOne(ctx context.Context, statement string, args ...any) error {
	changed, err := s.exec(ctx, statement, args...)
	if err == nil && changed == 0 {
		return sql.ErrNoRows
	}
	return err
}
