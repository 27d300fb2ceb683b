package capstest

import (
	"context"
	"sync"

	"github.com/rediscaps/rediscaps"
)

// Table is a fake database table with a truthful Counter. Its rows are the
// requests that created them, so it counts by tenant, variables, conditions and
// amounts as a real query would. It is safe for concurrent use.
//
// The zero Table is empty, and serves limits that have no Conditions. For the
// others use [NewTable].
type Table struct {
	limits []rediscaps.Limit

	mu    sync.Mutex
	rows  map[string][]row // by tenant
	calls int
	err   error
}

// row is an insert, or with a sign of -1 a delete.
type row struct {
	rediscaps.Request
	sign int64
}

// NewTable returns an empty table that knows the conditions of the given limits.
func NewTable(limits ...rediscaps.Limit) *Table { return &Table{limits: limits} }

// Insert adds req's amount to the table.
func (t *Table) Insert(req rediscaps.Request) { t.add(row{req, 1}) }

// Delete takes req's amount out of the table. The limiter's Release is still the
// test's to call.
func (t *Table) Delete(req rediscaps.Request) { t.add(row{req, -1}) }

// Create returns a function that inserts req, to pass to Do.
func (t *Table) Create(req rediscaps.Request) func(context.Context) error {
	return func(context.Context) error {
		t.Insert(req)
		return nil
	}
}

func (t *Table) add(r row) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rows == nil {
		t.rows = make(map[string][]row)
	}
	t.rows[r.Tenant()] = append(t.rows[r.Tenant()], r)
}

// Total returns the sum of the amounts that a tenant has, as set by Request.N.
func (t *Table) Total(tenant string) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	total, _ := t.sum(rediscaps.Key{Tenant: tenant}) // Only a limit's conditions can fail.
	return total
}

// Counter is a [rediscaps.CounterFunc] on the table. A row that lacks an
// attribute which the limit's conditions need is a [rediscaps.ErrConfig].
func (t *Table) Counter(_ context.Context, key rediscaps.Key) (int64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls++
	if t.err != nil {
		return 0, t.err
	}
	return t.sum(key)
}

// Calls returns how often Counter has been called.
func (t *Table) Calls() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.calls
}

// SetError makes Counter fail with err, as if the database were down, or work
// again if err is nil. After repeated failures a limiter waits up to
// RecheckAfter before it asks again, so [Redis.Advance] by that much.
func (t *Table) SetError(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = err
}

func (t *Table) sum(key rediscaps.Key) (total int64, err error) {
	tenants := map[string][]row{key.Tenant: t.rows[key.Tenant]}
	if key.Tenant == "" {
		tenants = t.rows
	}
	values := key.Values()
	for _, rows := range tenants {
		for _, r := range rows {
			counts, err := t.counts(r.Request, key.Limit, values)
			if err != nil {
				return 0, err
			}
			if counts {
				total = max(0, total+r.sign*r.AmountFor(key.Limit))
			}
		}
	}
	return total, nil
}

func (t *Table) counts(req rediscaps.Request, limit string, values map[string]string) (bool, error) {
	for variable, want := range values {
		if value, ok := req.Attr(variable); !ok || value != want {
			return false, nil
		}
	}
	for _, l := range t.limits {
		if l.Name == limit {
			return l.Applies(req)
		}
	}
	return true, nil
}
