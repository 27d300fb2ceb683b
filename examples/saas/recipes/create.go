package recipes

import (
	"context"
	"database/sql"
	"errors"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) createProject(ctx context.Context, tenant, id, name string) error {
	return s.projects.Do(ctx, rediscaps.For(tenant), func(ctx context.Context) error {
		tx, err := s.db.BeginTx(context.WithoutCancel(ctx), nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if _, err := tx.ExecContext(ctx, `INSERT INTO projects VALUES ($1, $2, $3)`, tenant, id, name); err != nil {
			return err
		}
		return tx.Commit()
	})
}

func (s *shop) deleteProject(ctx context.Context, tenant, id string) error {
	deleted, err := s.exec(ctx, `DELETE FROM projects WHERE tenant = $1 AND id = $2`, tenant, id)
	if err != nil {
		return err
	}
	return errors.Join(s.projects.Release(ctx, rediscaps.For(tenant).N(deleted)), s.names.Delete(ctx, tenant, id))
}

func (s *shop) putProject(ctx context.Context, tenant, id, name string) error {
	err := s.execOne(ctx, `UPDATE projects SET name = $3 WHERE tenant = $1 AND id = $2`, tenant, id, name)
	if errors.Is(err, sql.ErrNoRows) {
		return s.createProject(ctx, tenant, id, name)
	}
	return errors.Join(err, s.names.Delete(ctx, tenant, id))
}
