package recipes

import (
	"context"
	"fmt"
	"strings"
)

func (s *shop) projectNames(ctx context.Context, tenant string, ids []string) (page []string, err error) {
	byID, err := s.names.GetOrLoadMany(ctx, tenant, ids, func(ctx context.Context, missing []string) (map[string]string, error) {
		return s.readNames(ctx, tenant, missing) // SELECT id, name FROM projects WHERE tenant = $1 AND id IN (...)
	})
	for _, id := range ids {
		if name, ok := byID[id]; ok { // It may have been deleted since the ids were read.
			page = append(page, name)
		}
	}
	return page, err
}

func (s *shop) readNames(ctx context.Context, tenant string, ids []string) (map[string]string, error) {
	args, placeholders := []any{tenant}, make([]string, len(ids))
	for i, id := range ids {
		args, placeholders[i] = append(args, id), fmt.Sprint("$", i+2)
	}
	rows, err := s.db.QueryContext(ctx, `SELECT id, name FROM projects WHERE tenant = $1 AND id IN (`+strings.Join(placeholders, ", ")+`)`, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	names := make(map[string]string, len(ids))
	for rows.Next() {
		var id, name string
		if err := rows.Scan(&id, &name); err != nil {
			return nil, err
		}
		names[id] = name
	}
	return names, rows.Err()
}
