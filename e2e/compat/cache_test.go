package compat_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/e2e/compat/internal/worker"
)

// The id needs escaping in a key, and the value in JSON.
var ann = worker.Entry{ID: "ann:{1} é", Value: `Ann "<é>"`}

func withCaches(t *testing.T, test func(*testing.T, *pair)) {
	bothWays(t, func(t *testing.T, p *pair) {
		for _, w := range p.both() {
			w.do("StartCache", none)
		}
		test(t, p)
	})
}

func (w *process) get(id string) string { return begin[string](w, "Get", id)() }

func (w *process) getOrLoad(id, loaded string) string {
	return begin[string](w, "GetOrLoad", worker.Entry{ID: id, Value: loaded})()
}

func TestEachReadsTheOthersEntries(t *testing.T) {
	withCaches(t, func(t *testing.T, p *pair) {
		p.first.do("Set", ann)
		p.first.getOrLoad("bob", "Bob")
		p.first.getOrLoad("nobody", worker.NotFound)

		for id, want := range map[string]string{ann.ID: ann.Value, "bob": "Bob", "nobody": worker.NotFound} {
			assert.Equal(t, want, p.second.get(id))
			assert.Equal(t, want, p.second.getOrLoad(id, "loaded again"))
		}
	})
}

func TestTheOthersDeleteAndClearRemoveEntries(t *testing.T) {
	withCaches(t, func(t *testing.T, p *pair) {
		p.first.do("Set", ann)
		p.first.getOrLoad("bob", "Bob")

		p.second.do("Delete", ann.ID)
		assert.Equal(t, worker.Miss, p.first.get(ann.ID))
		assert.Equal(t, "Bob", p.first.get("bob"))
		p.second.do("Clear", none)
		assert.Equal(t, worker.Miss, p.first.get("bob"))
	})
}

func TestTheOthersWriteRevokesALoadInFlight(t *testing.T) {
	withCaches(t, func(t *testing.T, p *pair) {
		for _, write := range []struct {
			method string
			arg    any
			leaves string
		}{
			{"Delete", ann.ID, worker.Miss},
			{"Clear", none, worker.Miss},
			{"Set", worker.Entry{ID: ann.ID, Value: "newer"}, "newer"},
		} {
			finishLoad := paused[string](p, p.first, "GetOrLoad", ann)
			p.second.do(write.method, write.arg)
			finishLoad()
			for _, w := range p.both() {
				require.Equal(t, write.leaves, w.get(ann.ID), "%s reads after %s", w.release, write.method)
			}
		}
	})
}

func TestTheOthersLoadInFlightIsAMissAndThenServesBoth(t *testing.T) {
	withCaches(t, func(t *testing.T, p *pair) {
		finishLoad := paused[string](p, p.first, "GetOrLoad", ann)
		waiter := begin[string](p.second, "GetOrLoad", worker.Entry{ID: ann.ID, Value: "loaded again"})
		assert.Equal(t, worker.Miss, p.second.get(ann.ID))
		assert.Equal(t, ann.Value, finishLoad())
		assert.Equal(t, ann.Value, waiter())
	})
}
