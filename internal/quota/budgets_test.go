package quota

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/store"
)

func TestTheBudgetsKeptForARestartAreBoundedAndTheMostRecent(t *testing.T) {
	t.Parallel()
	restored := make(map[string]bool)
	m := budgetMemory{restore: func(p store.Part) { restored[p.Tenant] = true }}
	rule, state := new(store.Rule), &store.State{Settled: 1, Server: 1, Period: store.Period{Start: 1, End: 2}}
	const tenants = 2*maxRemembered + 10
	for i := range tenants {
		m.replace(store.Counter{Rule: rule, Tenant: strconv.Itoa(i)}, state)
	}

	m.meet(2)
	assert.LessOrEqual(t, len(restored), 2*maxRemembered)
	for i := tenants - maxRemembered; i < tenants; i++ {
		if !assert.True(t, restored[strconv.Itoa(i)], i) {
			break
		}
	}
}
