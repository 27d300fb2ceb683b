// Package truth is the fault suite's source of truth: a PostgreSQL database that logs every row it
// gains or loses.
package truth

import (
	"context"
	_ "embed"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
)

//go:embed schema.sql
var schema string

// DB is a pool of connections to the database.
type DB struct{ pool *pgxpool.Pool }

// Open returns a pool for the server at addr.
func Open(ctx context.Context, addr string) (DB, error) {
	pool, err := postgres.Connect(ctx, addr, 6)
	return DB{pool}, err
}

// Close closes the connections.
func (db DB) Close() { db.pool.Close() }

// Reconnect drops the connections, which a restart of the server has broken.
func (db DB) Reconnect() { db.pool.Reset() }

// Reset empties the database and gives every tenant the limit.
func (db DB) Reset(ctx context.Context, limit int64) error {
	if err := db.exec(ctx, schema); err != nil {
		return err
	}
	return db.exec(ctx, `INSERT INTO tenants SELECT generate_series(0, $1 - 1), $2::bigint`, history.Tenants, limit)
}

// SetMax changes every tenant's limit.
func (db DB) SetMax(ctx context.Context, limit int64) error {
	return db.exec(ctx, `UPDATE tenants SET max_projects = $1`, limit)
}

// Max returns the tenant's limit.
func (db DB) Max(ctx context.Context, tenant history.Tenant) (int64, error) {
	return db.number(ctx, `SELECT max_projects FROM tenants WHERE id = $1`, tenant)
}

// Count returns the tenant's number of rows.
func (db DB) Count(ctx context.Context, tenant history.Tenant) (int64, error) {
	return db.number(ctx, `SELECT count(*) FROM projects WHERE tenant = $1`, tenant)
}

// TenantsWithRoom returns the number of tenants below their limit.
func (db DB) TenantsWithRoom(ctx context.Context) (int64, error) {
	return db.number(ctx, `SELECT count(*) FROM tenants t WHERE max_projects > (SELECT count(*) FROM projects WHERE tenant = t.id)`)
}

// Insert adds a row, whatever the limit.
func (db DB) Insert(ctx context.Context, tenant history.Tenant, row int64) error {
	return db.exec(ctx, `INSERT INTO projects VALUES ($1, $2)`, row, tenant)
}

// Delete removes a row, and returns 1 if it was there.
func (db DB) Delete(ctx context.Context, row int64) (int64, error) {
	tag, err := db.pool.Exec(ctx, `DELETE FROM projects WHERE id = $1`, row)
	return tag.RowsAffected(), err
}

// DeleteSome removes up to n of the tenant's rows, and returns how many it did.
func (db DB) DeleteSome(ctx context.Context, tenant history.Tenant, n int) (int64, error) {
	tag, err := db.pool.Exec(ctx,
		`DELETE FROM projects WHERE id = ANY(ARRAY(SELECT id FROM projects WHERE tenant = $1 LIMIT $2 FOR UPDATE SKIP LOCKED))`, tenant, n)
	return tag.RowsAffected(), err
}

// Version returns the number that the cache holds for the tenant.
func (db DB) Version(ctx context.Context, tenant history.Tenant) (int64, error) {
	return db.number(ctx, `SELECT version FROM tenants WHERE id = $1`, tenant)
}

// NextVersion raises that number and returns it.
func (db DB) NextVersion(ctx context.Context, tenant history.Tenant) (int64, error) {
	return db.number(ctx, `UPDATE tenants SET version = version + 1 WHERE id = $1 RETURNING version`, tenant)
}

// Changes returns the log of inserts and deletes.
func (db DB) Changes(ctx context.Context) ([]history.Change, error) {
	rows, err := db.pool.Query(ctx, `SELECT tenant, project, inserted, at FROM changes ORDER BY seq`)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[history.Change])
}

func (db DB) exec(ctx context.Context, sql string, args ...any) error {
	_, err := db.pool.Exec(ctx, sql, args...)
	return err
}

func (db DB) number(ctx context.Context, sql string, args ...any) (n int64, err error) {
	err = db.pool.QueryRow(ctx, sql, args...).Scan(&n)
	return n, err
}
