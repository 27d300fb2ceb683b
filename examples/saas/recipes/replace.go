package recipes

import (
	"context"
	"database/sql"
	"errors"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) replaceFile(ctx context.Context, tenant, project, id string, size int64) error {
	bytesOnly := func(n int64) rediscaps.Request {
		return rediscaps.For(tenant).With("project", project).N(0).NFor("bytes", max(n, 0))
	}
	for {
		old, err := s.sizeOf(ctx, tenant, project, id)
		if err != nil {
			return err
		}
		err = s.files.Do(ctx, bytesOnly(size-old), func(ctx context.Context) error {
			return s.execOne(ctx, `UPDATE files SET size = $4 WHERE tenant = $1 AND project = $2 AND id = $3 AND size = $5`,
				tenant, project, id, size, old)
		})
		if err == nil {
			return s.files.Release(ctx, bytesOnly(old-size))
		}
		if !errors.Is(err, sql.ErrNoRows) { // With no row, the size has changed since it was read.
			return err
		}
	}
}

func (s *shop) sizeOf(ctx context.Context, tenant, project, id string) (size int64, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT size FROM files WHERE tenant = $1 AND project = $2 AND id = $3`, tenant, project, id).Scan(&size)
	return size, err
}
