package truth

// The record of work: when it ran, and what it used.

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// BeginRun records that the work for a row is running, whatever the limits.
func (db DB) BeginRun(ctx context.Context, tenant history.Tenant, row int64) error {
	return db.exec(ctx, `INSERT INTO runs (id, tenant) VALUES ($1, $2)`, row, tenant)
}

// EndRun records that it is over, and what it used.
func (db DB) EndRun(ctx context.Context, row, used int64) error {
	return db.exec(ctx, `UPDATE runs SET ended = clock_timestamp(), used = $2 WHERE id = $1`, row, used)
}

// Bill records a run that has ended, and reports whether its id is new.
func (db DB) Bill(ctx context.Context, tenant history.Tenant, id, used int64) (first bool, _ error) {
	tag, err := db.pool.Exec(ctx, `INSERT INTO runs (id, tenant, ended, used) VALUES ($1, $2, clock_timestamp(), $3) ON CONFLICT DO NOTHING`, id, tenant, used)
	return tag.RowsAffected() == 1, err
}

// Billed reports whether a run has the id.
func (db DB) Billed(ctx context.Context, id int64) (bool, error) {
	n, err := db.number(ctx, `SELECT count(*) FROM runs WHERE id = $1`, id)
	return n > 0, err
}

// Spent returns what the runs of a tenant, or of All, used that ended from start until before end.
func (db DB) Spent(ctx context.Context, tenant history.Tenant, start, end time.Time) (int64, error) {
	return db.number(ctx, `SELECT coalesce(sum(used), 0)::bigint FROM runs WHERE $1::int IN (tenant, $4::int) AND ended >= $2 AND ended < $3`,
		tenant, start, end, history.All)
}

// Runs returns all of them, in the order of their beginnings.
func (db DB) Runs(ctx context.Context) ([]history.Run, error) {
	return list[history.Run](ctx, db, `SELECT id, began, coalesce(ended, began), used FROM runs ORDER BY began`)
}

// Anchor returns the moment from which all tenants' periods are laid out.
func (db DB) Anchor(ctx context.Context) (anchor time.Time, err error) {
	err = db.pool.QueryRow(ctx, `SELECT anchor FROM subscription`).Scan(&anchor)
	return anchor.UTC(), err
}

// SetAnchor changes it.
func (db DB) SetAnchor(ctx context.Context, anchor time.Time) error {
	return db.exec(ctx, `UPDATE subscription SET anchor = $1`, anchor)
}
