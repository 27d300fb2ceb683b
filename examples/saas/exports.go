package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"net/http"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	topUpExports = 100 // what one top-up gives, for a year
	maxTopUps    = 900 // unexpired ones; a counter can have 1,000 credits
)

// postExport orders an export, which the month's allowance or a top-up pays for.
func (s *service) postExport(w http.ResponseWriter, r *http.Request) error {
	req, id := caller(r), rand.Text()
	err := s.exports.Do(r.Context(), req, func(ctx context.Context) error {
		return s.db.change(ctx, `INSERT INTO exports VALUES ($1, $2, $3)`, req.Tenant(), time.Now().UnixMilli(), id)
	})
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, map[string]string{"id": id})
	return nil
}

// putTopUp books a top-up that has been paid for. Its id is the payment's, so a
// webhook that comes twice gives one top-up.
func (s *service) putTopUp(w http.ResponseWriter, r *http.Request) error {
	ctx, req, now := r.Context(), caller(r), time.Now()
	if _, err := s.db.plan(ctx, req.Tenant()); err != nil {
		return err
	}
	var others int
	err := s.db.QueryRowContext(ctx, `SELECT count(*) FROM top_ups WHERE tenant = $1 AND id <> $2 AND expires > $3`,
		req.Tenant(), r.PathValue("id"), now.UnixMilli()).Scan(&others)
	if err != nil {
		return err
	}
	if others >= maxTopUps {
		return problemf(http.StatusConflict, "A tenant can have %d top-ups at a time.", maxTopUps)
	}
	status := http.StatusCreated
	err = s.db.change(ctx, `INSERT INTO top_ups VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`,
		req.Tenant(), r.PathValue("id"), topUpExports, now.UnixMilli(), now.AddDate(1, 0, 0).UnixMilli())
	if errors.Is(err, sql.ErrNoRows) {
		status = http.StatusOK
	} else if err != nil {
		return err
	}
	_ = s.exports.Refresh(context.WithoutCancel(ctx), req)
	writeJSON(w, status, map[string]string{"id": r.PathValue("id")})
	return nil
}

// countExports is the SpentFunc.
func (db database) countExports(ctx context.Context, key rediscaps.Key, start, end time.Time) (n int64, err error) {
	err = db.QueryRowContext(ctx, `SELECT count(*) FROM exports WHERE tenant = $1 AND ordered >= $2 AND ordered < $3`,
		key.Tenant, start.UnixMilli(), end.UnixMilli()).Scan(&n)
	return n, err
}

// topUps is the CreditFunc. It returns the expired ones too: if Redis loses its data,
// the limiter needs them to work out what the others have left.
func (db database) topUps(ctx context.Context, key rediscaps.Key) (credits []rediscaps.Credit, _ error) {
	rows, err := db.QueryContext(ctx, `SELECT id, amount, starts, expires FROM top_ups WHERE tenant = $1`, key.Tenant)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var c rediscaps.Credit
		var starts, expires int64
		if err := rows.Scan(&c.ID, &c.Amount, &starts, &expires); err != nil {
			return nil, err
		}
		c.Starts, c.Expires = time.UnixMilli(starts), time.UnixMilli(expires)
		credits = append(credits, c)
	}
	return credits, rows.Err()
}
