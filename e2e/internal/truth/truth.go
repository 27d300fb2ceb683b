// Package truth is the fault suite's source of truth: a PostgreSQL database that logs every row it
// gains or loses.
package truth

import (
	"context"
	_ "embed"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/rediscaps/rediscaps"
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

// Reset empties the database and gives each limit its first plan.
func (db DB) Reset(ctx context.Context, limits []rediscaps.Limit) error {
	err := errors.Join(db.exec(ctx, schema), db.exec(ctx, `INSERT INTO tenants SELECT generate_series(0, $1 - 1)`, history.Tenants))
	for _, limit := range limits {
		err = errors.Join(err, db.exec(ctx, `INSERT INTO plans VALUES ($1, $2)`, limit.Name, limit.Max))
	}
	return err
}

// SetMax changes a limit's plan, for all its counters.
func (db DB) SetMax(ctx context.Context, limit string, most int64) error {
	return db.exec(ctx, `UPDATE plans SET most = $2 WHERE name = $1`, limit, most)
}

// Max returns a limit's plan.
func (db DB) Max(ctx context.Context, limit string) (int64, error) {
	return db.number(ctx, `SELECT most FROM plans WHERE name = $1`, limit)
}

// Count returns the number of rows under a counter.
func (db DB) Count(ctx context.Context, c history.Counter) (int64, error) {
	return db.number(ctx, `SELECT count(*) FROM projects WHERE strict = $1 AND $2::int IN (tenant, $4::int) AND $3::int IN (member, $4::int)`,
		c.Strict, c.Tenant, c.User, history.All)
}

// Owners returns the owner of each row.
func (db DB) Owners(ctx context.Context) ([]history.Owner, error) {
	return list[history.Owner](ctx, db, `SELECT tenant, member FROM projects`)
}

// Insert adds a row, whatever the limits.
func (db DB) Insert(ctx context.Context, owner history.Owner, row int64) error {
	return db.exec(ctx, `INSERT INTO projects VALUES ($1, $2, $3, $4)`, row, owner.Tenant, owner.User, owner.Tenant.Strict())
}

// Delete removes a row, and returns its owner if it was there.
func (db DB) Delete(ctx context.Context, row int64) ([]history.Owner, error) {
	return list[history.Owner](ctx, db, `DELETE FROM projects WHERE id = $1 RETURNING tenant, member`, row)
}

// DeleteSome removes up to n of the tenant's rows, and returns their owners.
func (db DB) DeleteSome(ctx context.Context, tenant history.Tenant, n int) ([]history.Owner, error) {
	return list[history.Owner](ctx, db, `DELETE FROM projects
		WHERE id = ANY(ARRAY(SELECT id FROM projects WHERE tenant = $1 LIMIT $2 FOR UPDATE SKIP LOCKED)) RETURNING tenant, member`, tenant, n)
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
	return list[history.Change](ctx, db, `SELECT tenant, member, project, inserted, at FROM changes ORDER BY seq`)
}

func list[T any](ctx context.Context, db DB, sql string, args ...any) ([]T, error) {
	rows, err := db.pool.Query(ctx, sql, args...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[T])
}

func (db DB) exec(ctx context.Context, sql string, args ...any) error {
	_, err := db.pool.Exec(ctx, sql, args...)
	return err
}

func (db DB) number(ctx context.Context, sql string, args ...any) (n int64, err error) {
	err = db.pool.QueryRow(ctx, sql, args...).Scan(&n)
	return n, err
}
