package worker

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
)

// What the cache's methods give and take in place of a value.
const (
	Miss     = "<miss>"
	NotFound = "<not found>"
)

// Entry is an id with the value to store, or for the loader to return.
type Entry struct{ ID, Value string }

// StartCache makes the cache.
func (w *Worker) StartCache(None, *None) (err error) {
	w.cache, err = rediscaps.NewHashStore[string](w.client, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, NotFoundTTL: time.Hour,
		Timeout: Patience, CallbackTimeout: Patience,
	})
	return err
}

// Set stores an entry.
func (w *Worker) Set(entry Entry, _ *None) error {
	return w.cache.Set(context.Background(), tenant, entry.ID, entry.Value)
}

// Get reads an entry.
func (w *Worker) Get(id string, value *string) (err error) {
	*value, err = valueOrAbsence(w.cache.Get(context.Background(), tenant, id))
	return err
}

// GetOrLoad reads an entry, with a loader that returns entry.Value.
func (w *Worker) GetOrLoad(entry Entry, value *string) (err error) {
	*value, err = valueOrAbsence(w.cache.GetOrLoad(context.Background(), tenant, entry.ID, func(ctx context.Context) (string, error) {
		if entry.Value == NotFound {
			return "", rediscaps.ErrNotFound
		}
		return entry.Value, w.pauseIfAsked(ctx)
	}))
	return err
}

// Delete removes an entry.
func (w *Worker) Delete(id string, _ *None) error {
	return w.cache.Delete(context.Background(), tenant, id)
}

// Clear removes all entries.
func (w *Worker) Clear(None, *None) error { return w.cache.Clear(context.Background(), tenant) }

func valueOrAbsence(value string, err error) (string, error) {
	switch {
	case errors.Is(err, rediscaps.ErrNotFound):
		return NotFound, nil
	case errors.Is(err, rediscaps.ErrMiss):
		return Miss, nil
	}
	return value, err
}
