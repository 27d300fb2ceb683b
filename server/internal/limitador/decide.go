package limitador

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/rls"
)

// call is one request, from HTTP or gRPC.
type call struct {
	namespace string
	input     limits.Input
	delta     uint64
}

// counter is one that a call concerns.
type counter struct {
	limit  *limits.Limit
	values string

	// These are set once the store has been asked.
	used     uint64
	resetsIn time.Duration // 0 if no window is open
}

// stored reports whether anything accumulates on the counter.
func (c *counter) stored() bool { return c.limit.Seconds > 0 }

func (c *counter) remaining() uint64 { return c.limit.Max - min(c.used, c.limit.Max) }

// fits reports whether there is room for n more.
func (c *counter) fits(n uint64) bool {
	most := c.limit.Max
	if c.stored() {
		most = unsigned(amountOf(most))
	}
	return c.used <= most && n <= most-c.used
}

func (c *counter) timeLeft() time.Duration {
	if c.resetsIn > 0 {
		return c.resetsIn
	}
	return windowOf(c.limit)
}

// match is the counters that a call concerns.
type match struct {
	*namespace // nil if it is unknown
	counters   []counter
}

func (s *service) match(c *call) (match, error) {
	m := match{namespace: s.namespace(c.namespace)}
	if m.namespace == nil {
		return m, nil
	}
	for _, limit := range m.limits {
		if values, applies, err := limit.Match(&c.input); err != nil {
			return m, err
		} else if applies {
			m.counters = append(m.counters, counter{limit: limit, values: values})
		}
	}
	return m, nil
}

// request returns the library's request for n on the stored counters, if there are any.
func (m *match) request(n uint64) (req rediscaps.Request, ok bool) {
	req = rediscaps.For(tenant).N(amountOf(n))
	for i := range m.counters {
		if c := &m.counters[i]; c.stored() {
			req, ok = req.With(c.limit.Identity, c.values), true
		}
	}
	return req, ok
}

// note takes the store's numbers.
func (m *match) note(stored ...rediscaps.Counter) {
	for _, s := range stored {
		for j := range m.counters {
			if c := &m.counters[j]; c.limit.Identity == s.Key.Limit {
				c.used, c.resetsIn = unsigned(s.Used+s.Reserved), s.ResetsIn
			}
		}
	}
}

func (m *match) read(ctx context.Context) error {
	req, ok := m.request(0)
	if !ok {
		return nil
	}
	stored, err := m.windows.Counters(ctx, req)
	m.note(stored...)
	return err
}

// refusing returns a limit that has no room for n more, by the numbers noted so far.
func (m *match) refusing(n uint64) *limits.Limit {
	for i := range m.counters {
		if !m.counters[i].fits(n) {
			return m.counters[i].limit
		}
	}
	return nil
}

// check returns a limit that has no room for the call's delta, or nil. It counts nothing.
func (s *service) check(ctx context.Context, c *call) (refusing *limits.Limit, _ error) {
	m, err := s.match(c)
	if err == nil {
		err = m.read(ctx)
	}
	return m.refusing(c.delta), err
}

// report counts the call's delta, also past a limit.
func (s *service) report(ctx context.Context, c *call) (match, error) {
	m, err := s.match(c)
	if req, ok := m.request(c.delta); ok && err == nil && c.delta > 0 {
		err = m.windows.Record(ctx, req)
	}
	return m, err
}

// checkAndReport counts the call's delta on all its counters if it fits them all, and otherwise on none.
func (s *service) checkAndReport(ctx context.Context, c *call, withHeaders bool) (decision rls.Decision, _ error) {
	m, err := s.match(c)
	if err != nil {
		return decision, err
	}
	var refusing *limits.Limit
	var headers []rls.Header
	if withHeaders {
		refusing, headers, err = m.spendWithHeaders(ctx, c.delta)
	} else {
		refusing, err = m.spend(ctx, c.delta, false)
	}
	if err != nil {
		return decision, err
	}
	s.metrics.decided(c, refusing, c.delta)
	return rls.Decision{OverLimit: refusing != nil, Headers: headers}, nil
}

// spend returns the limit that refused, or nil. With noting, a grant notes the numbers that it has left.
func (m *match) spend(ctx context.Context, n uint64, noting bool) (refusing *limits.Limit, err error) {
	req, ok := m.request(n)
	switch refusing = m.refusing(n); {
	case refusing != nil || !ok:
		return refusing, nil
	case n == 0: // The library would grant it even on a counter that is past its limit.
		err = m.read(ctx)
		return m.refusing(0), err
	case noting:
		var stored []rediscaps.Counter
		stored, err = m.windows.SpendCounters(ctx, req)
		m.note(stored...)
	default:
		err = m.windows.Spend(ctx, req)
	}
	if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
		m.note(refusal.Counter)
		return m.limit(refusal.Counter.Key.Limit), nil
	}
	return nil, err
}

func (m *match) spendWithHeaders(ctx context.Context, n uint64) (refusing *limits.Limit, _ []rls.Header, _ error) {
	refusing, err := m.spend(ctx, n, true)
	if err != nil {
		return nil, nil, err
	}
	// A refusal has the numbers of one counter at most. It stands even if the rest can't be read.
	known := refusing == nil || len(m.counters) == 1 && m.counters[0].resetsIn > 0
	if !known && m.read(ctx) != nil {
		return refusing, nil, nil //nolint:nilerr // as above
	}
	for i := range m.counters {
		if c := &m.counters[i]; refusing != nil || !c.stored() { // The headers show the delta as counted.
			c.used += min(n, c.remaining())
		}
	}
	return refusing, rateLimitHeaders(m.counters), nil
}
