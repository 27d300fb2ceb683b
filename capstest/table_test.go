package capstest_test

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

func TestATableCountsAsAQueryWould(t *testing.T) {
	table := capstest.NewTable(rediscaps.Limit{Name: "gpus", Conditions: []rediscaps.Condition{rediscaps.Has("kind"), rediscaps.Equals("kind", "gpu")}})
	ann := acme.With("user", "ann")
	table.Insert(acme)
	table.Insert(ann.N(3).With("kind", "gpu").NFor("bytes", 500))
	table.Insert(ann.With("kind", "cpu"))
	table.Insert(acme.With("user", "bob").N(5))
	table.Delete(acme.With("user", "bob"))
	require.NoError(t, table.Create(rediscaps.For("other").With("user", "ann"))(t.Context()))
	table.Delete(rediscaps.For("overdrawn"))

	projects := rediscaps.Key{Limit: "projects", Tenant: "acme"}
	global := rediscaps.Key{Limit: "projects"}
	for key, want := range map[rediscaps.Key]int64{
		projects:                                 9,
		projects.With("user", "ann"):             4,
		projects.With("user", ""):                0,
		global.With("user", "ann"):               5,
		{Limit: "gpus", Tenant: "acme"}:          3,
		{Limit: "bytes", Tenant: "acme"}:         506,
		{Limit: "projects", Tenant: "overdrawn"}: 0,
	} {
		n, err := table.Counter(t.Context(), key)
		require.NoError(t, err)
		assert.Equal(t, want, n, key)
	}
	assert.EqualValues(t, 9, table.Total("acme"))
}

func TestTheZeroTableIsSafeForConcurrentUse(t *testing.T) {
	var table capstest.Table
	var all sync.WaitGroup
	for range 20 {
		all.Go(func() {
			table.Insert(acme)
			n, err := table.Counter(t.Context(), rediscaps.Key{Tenant: "acme"})
			assert.NoError(t, err)
			assert.Positive(t, n)
		})
	}
	all.Wait()
	assert.EqualValues(t, 20, table.Total("acme"))
	assert.Equal(t, 20, table.Calls())
}

func TestATableFailsUntilItsErrorIsCleared(t *testing.T) {
	table := capstest.NewTable()
	for _, want := range []error{errors.New("no database"), nil} {
		table.SetError(want)
		_, err := table.Counter(t.Context(), rediscaps.Key{Tenant: "acme"})
		assert.Equal(t, want, err)
	}
	assert.Equal(t, 2, table.Calls())
}

func TestADeleteOfNothingDoesNotCancelALaterInsert(t *testing.T) {
	table := capstest.NewTable()
	table.Delete(acme)
	table.Insert(acme)
	assert.EqualValues(t, 1, table.Total("acme"))
}

func TestARowWithoutAConditionsAttributeFailsTheCount(t *testing.T) {
	table := capstest.NewTable(rediscaps.Limit{Name: "gpus", Conditions: []rediscaps.Condition{rediscaps.Equals("kind", "gpu")}})
	table.Insert(acme)
	_, err := table.Counter(t.Context(), rediscaps.Key{Limit: "gpus", Tenant: "acme"})
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
}

func TestATableCountsByNameAndThenByUnit(t *testing.T) {
	table := capstest.NewTable(monthly)
	table.Insert(acme.NFor("tokens", 100))
	table.Insert(acme.NFor("tokens", 100).NFor("monthly", 20))
	table.Insert(acme.N(3))
	n, err := table.Counter(t.Context(), rediscaps.Key{Limit: "monthly", Tenant: "acme"})
	require.NoError(t, err)
	assert.EqualValues(t, 120, n)
}

func TestSpentSumsTheInsertsFromStartUntilBeforeEnd(t *testing.T) {
	table := capstest.NewTable(monthly)
	start := time.Date(2031, time.May, 1, 0, 0, 0, 0, time.UTC)
	end := start.Add(time.Hour)
	for amount, at := range map[int64]time.Time{1: start.Add(-1), 20: start, 300: end.Add(-1), 4000: end} {
		table.SetClock(func() time.Time { return at })
		table.Insert(acme.NFor("tokens", amount))
		table.Delete(acme.NFor("tokens", amount))
	}
	spent, err := table.Spent(t.Context(), rediscaps.Key{Limit: "monthly", Tenant: "acme"}, start, end)
	require.NoError(t, err)
	assert.EqualValues(t, 320, spent)
	assert.Equal(t, 1, table.Calls())
}
