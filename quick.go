package rediscaps

import (
	"context"
	"sync/atomic"

	"github.com/rediscaps/rediscaps/internal/store"
)

// quickWork is the short path of Do, for a limiter of one cap whose room is in this process. Most
// creates succeed and report nothing, and those never need a Reservation. For the others it
// becomes an ordinary [work]. Like that, it is the context that the create runs in.
type quickWork struct {
	context.Context //nolint:containedctx // it is the work's context

	limiter *CountLimiter
	rules   *ruleSet
	amount  int64
	tenant  string
	attrs   *pair[string]
	held    store.Quick

	became atomic.Pointer[work] // or endedQuickly
}

// endedQuickly stands for work that has ended with no Reservation, so a late Report is an error.
var endedQuickly = func() *work {
	w := new(work)
	w.access.Store(recycled)
	return w
}()

// beginQuickly returns nil if the request must take the long path.
func (l *CountLimiter) beginQuickly(ctx context.Context, req *Request) (_ *quickWork, c store.Counter) {
	rules := l.core.rules.Load()
	if !rules.quick || req.wait != 0 || req.extra != nil || req.amounts != nil ||
		req.amount <= 0 || req.amount > MaxAmount || checkID("tenant", req.tenant) != nil {
		return nil, c
	}
	c, err := rules.match(rules.rules[0], req, false)
	if err != nil || c.Rule == nil {
		return nil, c
	}
	held := l.core.engine.TakeQuickly(ctx, c, req.amount)
	if held.Source == nil {
		return nil, c
	}
	return &quickWork{Context: ctx, limiter: l, rules: rules, amount: req.amount, tenant: req.tenant, attrs: req.attrs, held: held}, c
}

func (q *quickWork) run(c store.Counter, create func(context.Context) error) (err error) {
	err = errPanicked
	defer func() {
		switch {
		case err != nil || !q.became.CompareAndSwap(nil, endedQuickly):
			q.asWork().end(q.Context, err)
		case !q.limiter.core.engine.CommitQuickly(q.Context, q.held, c, q.amount):
			q.newWork().end(q.Context, nil)
		}
	}()
	return create(q)
}

func (q *quickWork) Value(key any) any {
	if key == (workKey{q.limiter}) {
		return q.asWork()
	}
	return q.Context.Value(key)
}

// String keeps a log line from printing the request.
func (q *quickWork) String() string { return workContextName }

func (q *quickWork) asWork() *work {
	if q.became.Load() == nil {
		q.became.CompareAndSwap(nil, q.newWork())
	}
	return q.became.Load()
}

// newWork changes nothing, so its result may be thrown away.
func (q *quickWork) newWork() *work {
	r := &Reservation{limiter: q.limiter, rules: q.rules, req: Request{tenant: q.tenant, amount: q.amount, attrs: q.attrs}}
	c, _ := q.rules.match(q.rules.rules[0], &r.req, false) // It has matched before.
	q.limiter.core.engine.Adopt(&r.grant, q.held, c, q.amount)
	w := &work{limiter: q.limiter, reservation: r}
	w.start(q.Context, nil)
	return w
}
