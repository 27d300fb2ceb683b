package capstest

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
)

// Table is a fake database table with a truthful Counter and SpentFunc. Its rows
// are the requests that created them, so it counts by tenant, variables, conditions,
// amounts and time as a real query would. It is safe for concurrent use.
//
// The zero Table is empty, and serves limits that have no Conditions and no Unit.
// For the others use [NewTable].
type Table struct {
	limits []rediscaps.Limit

	mu    sync.Mutex
	rows  map[string][]row // by tenant
	now   func() time.Time // or nil
	calls int
	err   error
}

// row is an insert, or with a sign of -1 a delete.
type row struct {
	rediscaps.Request
	sign int64
	at   time.Time
}

// NewTable returns an empty table that knows the conditions and units of the given
// limits. A row with no amount from NFor counts as 0 for a limit that has a Unit.
func NewTable(limits ...rediscaps.Limit) *Table { return &Table{limits: limits} }

// SetClock sets the clock that dates new rows, such as [Redis.Now]. The default
// is [time.Now].
func (t *Table) SetClock(now func() time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.now = now
}

// Insert adds req's amount to the table.
func (t *Table) Insert(req rediscaps.Request) { t.add(req, 1) }

// Delete takes req's amount out of the table. The limiter's Release is still the
// test's to call.
func (t *Table) Delete(req rediscaps.Request) { t.add(req, -1) }

// Create returns a function that inserts req, to pass to Do.
func (t *Table) Create(req rediscaps.Request) func(context.Context) error {
	return func(context.Context) error {
		t.Insert(req)
		return nil
	}
}

func (t *Table) add(req rediscaps.Request, sign int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rows == nil {
		t.rows = make(map[string][]row)
	}
	if t.now == nil {
		t.now = time.Now
	}
	t.rows[req.Tenant()] = append(t.rows[req.Tenant()], row{Request: req, sign: sign, at: t.now()})
}

// Total returns the sum of the amounts that a tenant has, as set by Request.N.
func (t *Table) Total(tenant string) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	total, _ := t.sum(rediscaps.Key{Tenant: tenant}, everyRow) // Only a limit's conditions can fail.
	return total
}

// Counter is a [rediscaps.CounterFunc] on the table. A row that lacks an
// attribute which the limit's conditions need is a [rediscaps.ErrConfig].
func (t *Table) Counter(_ context.Context, key rediscaps.Key) (int64, error) {
	return t.query(key, everyRow)
}

// Spent is a [rediscaps.SpentFunc] on the table: the sum of what was inserted from
// start until before end, by the clock of [Table.SetClock]. A Delete gives nothing back.
func (t *Table) Spent(_ context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
	return t.query(key, func(r row) bool { return r.sign > 0 && !r.at.Before(start) && r.at.Before(end) })
}

func everyRow(row) bool { return true }

func (t *Table) query(key rediscaps.Key, where func(row) bool) (int64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls++
	if t.err != nil {
		return 0, t.err
	}
	return t.sum(key, where)
}

// Calls returns how often Counter and Spent have been called.
func (t *Table) Calls() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.calls
}

// SetError makes Counter and Spent fail with err, as if the database were down, or
// work again if err is nil. After repeated failures a limiter waits up to
// RecheckAfter before it asks again, so [Redis.Advance] by that much.
func (t *Table) SetError(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = err
}

func (t *Table) sum(key rediscaps.Key, where func(row) bool) (total int64, err error) {
	tenants := map[string][]row{key.Tenant: t.rows[key.Tenant]}
	if key.Tenant == "" {
		tenants = t.rows
	}
	limit, values := rediscaps.Limit{Name: key.Limit}, key.Values()
	if i := slices.IndexFunc(t.limits, func(l rediscaps.Limit) bool { return l.Name == key.Limit }); i >= 0 {
		limit = t.limits[i]
	}
	for _, rows := range tenants {
		for _, r := range rows {
			if !where(r) || !r.has(values) {
				continue
			}
			applies, err := limit.Applies(r.Request)
			if err != nil {
				return 0, err
			}
			if applies {
				total = max(0, total+r.sign*r.amountOf(limit))
			}
		}
	}
	return total, nil
}

func (r row) has(values map[string]string) bool {
	for variable, want := range values {
		if value, ok := r.Attr(variable); !ok || value != want {
			return false
		}
	}
	return true
}

// amountOf goes by the limit's Name, and then by its Unit if it has one, or else by N.
func (r row) amountOf(limit rediscaps.Limit) int64 {
	if limit.Unit == "" {
		return r.AmountFor(limit.Name)
	}
	return r.N(r.N(0).AmountFor(limit.Unit)).AmountFor(limit.Name)
}
