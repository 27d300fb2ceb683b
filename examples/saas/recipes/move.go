package recipes

import (
	"context"
	"errors"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) transferProject(ctx context.Context, id, from, to string) error {
	err := s.projects.Do(ctx, rediscaps.For(to), func(ctx context.Context) error {
		return s.execOne(ctx, `UPDATE projects SET tenant = $3 WHERE tenant = $1 AND id = $2`, from, id, to)
	})
	if err != nil {
		return err
	}
	return errors.Join(s.projects.Release(ctx, rediscaps.For(from)), s.names.Delete(ctx, from, id), s.names.Delete(ctx, to, id))
}

func (s *shop) moveFile(ctx context.Context, tenant, id, from, to string) error {
	file := rediscaps.For(tenant).N(0).NFor("files-per-project", 1) // The tenant's bytes stay the same.
	err := s.files.Do(ctx, file.With("project", to), func(ctx context.Context) error {
		return s.execOne(ctx, `UPDATE files SET project = $4 WHERE tenant = $1 AND project = $2 AND id = $3`, tenant, from, id, to)
	})
	if err != nil {
		return err
	}
	return s.files.Release(ctx, file.With("project", from))
}
