package quota

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/store"
)

func TestWithNoObserverOrdinaryEventsCostNothing(t *testing.T) {
	var (
		e    Engine
		told []Event
	)
	e.Observer = func(_ context.Context, event Event) { told = append(told, event) }
	ctx := t.Context()
	assert.Zero(t, e.Now(), "no clock is read")
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		e.Emit(ctx, Event{Op: OpReserve})
		e.reportEnd(ctx, 0, OpCommit, &store.Part{}, nil)
	}))
	assert.Empty(t, told)

	e.Emit(ctx, Event{Err: errors.New("the database is down")})
	e.Emit(ctx, Event{Drift: 1})
	assert.Len(t, told, 2)
}
