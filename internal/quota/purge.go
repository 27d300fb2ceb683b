package quota

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Purge is the Change by which erase deletes counters from the store. Nothing that this
// process remembers of them brings them back.
func Purge(erase func(context.Context) error) Change {
	return func(e *Engine, ctx context.Context, parts []store.Part) error {
		if err := e.outbox.flush(ctx, parts); err != nil {
			return err
		}
		for i := range parts {
			e.budgets.replace(parts[i].Counter, new(store.State))
		}
		return erase(ctx)
	}
}
