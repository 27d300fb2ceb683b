package recipes

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) importProjects(ctx context.Context, tenant string, ids []string) error {
	batch, err := s.projects.Reserve(ctx, rediscaps.For(tenant).N(int64(len(ids))))
	if err != nil {
		return err
	}
	defer func() { _ = batch.Cancel(ctx) }() // It does nothing after a commit.

	inserted, err := s.insertSkippingDuplicates(ctx, tenant, ids)
	if err != nil {
		return err
	}
	if err := batch.CommitN(ctx, inserted); !errors.Is(err, rediscaps.ErrOverrun) {
		return err
	}
	return nil // The rows are in, and the observer has been told of the overrun.
}

func (s *shop) insertSkippingDuplicates(ctx context.Context, tenant string, ids []string) (int64, error) {
	if len(ids) == 0 {
		return 0, nil
	}
	args, rows := []any{tenant}, make([]string, len(ids))
	for i, id := range ids {
		args, rows[i] = append(args, id), fmt.Sprintf("($1, $%d, 'imported')", i+2)
	}
	return s.exec(ctx, `INSERT INTO projects VALUES `+strings.Join(rows, ", ")+` ON CONFLICT DO NOTHING`, args...)
}
