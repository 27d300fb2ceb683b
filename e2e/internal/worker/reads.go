package worker

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// cache is the library, or the control. It holds one Doc for each tenant.
type cache interface {
	// getOrLoad sets call.Fallback.
	getOrLoad(ctx context.Context, call *history.Call, load func(context.Context) (history.Doc, error)) (history.Doc, error)
	invalidate(ctx context.Context, tenant history.Tenant) error
}

const docID = "doc"

type libraryCache struct {
	store *rediscaps.HashStore[history.Doc]
}

func (c libraryCache) getOrLoad(ctx context.Context, call *history.Call, load func(context.Context) (history.Doc, error)) (history.Doc, error) {
	ctx, notes := withNotes(ctx)
	defer func() { call.Fallback = notes.fallback.Load() }()
	return c.store.GetOrLoad(ctx, call.Tenant.Name(), docID, load)
}

func (c libraryCache) invalidate(ctx context.Context, tenant history.Tenant) error {
	if oneIn(5) {
		return c.store.Clear(ctx, tenant.Name())
	}
	return c.store.Delete(ctx, tenant.Name(), docID)
}

func (w *worker) read(ctx context.Context) {
	tenant := rand.N(history.BusyTenants)
	read := &history.Read{Call: w.begin(tenant)}
	doc, err := w.cache.getOrLoad(ctx, &read.Call, func(ctx context.Context) (history.Doc, error) {
		began := time.Now()
		version, err := w.db.Version(ctx, tenant)
		time.Sleep(rand.N(30 * time.Millisecond)) // time for a write and its Delete to overtake this load
		load := history.Span{From: began, To: time.Now()}
		if err != nil {
			w.report(Report{CallbackFailure: &history.CallbackFailure{Span: load}})
		}
		return history.Doc{Version: version, Loader: w.ID, Load: load}, err
	})
	end(&read.Call, err)
	read.Doc = doc
	w.report(Report{Read: read})
}

func (w *worker) write(ctx context.Context) {
	tenant := rand.N(history.BusyTenants)
	version, err := w.db.NextVersion(ctx, tenant)
	if err != nil {
		return
	}
	inv := &history.Invalidation{Call: w.begin(tenant), Version: version}
	end(&inv.Call, w.cache.invalidate(ctx, tenant))
	w.report(Report{Invalidation: inv})
}
