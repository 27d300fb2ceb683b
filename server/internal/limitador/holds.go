package limitador

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
)

// reservation is what Reserve has held. Each counter has a hold of its own, since each
// ends with its own window. A hold is a slot of the concurrent limit beside that window.
type reservation struct {
	id     string // empty if nothing is held
	amount uint64
}

// reserve holds the call's delta, or part of it, if that fits beside what is counted and held.
//
// It takes its holds first and reads the counts second, and commit counts first and releases
// second. So usage that moves from a hold to a count meanwhile is seen at least once.
func (s *service) reserve(ctx context.Context, c *call, ttl time.Duration) (_ reservation, refusing *limits.Limit, _ error) {
	m, err := s.match(c)
	if err == nil {
		err = m.read(ctx)
	}
	if refusing = m.refusing(c.delta); err != nil || refusing != nil {
		return reservation{}, refusing, err
	}
	r, longest := reservation{amount: c.delta}, time.Duration(0)
	for i := range m.counters {
		counter := &m.counters[i]
		r.amount = min(r.amount, uint64(s.options.maxReservationFraction*float64(amountOf(counter.limit.Max))))
		longest = max(longest, min(ttl, counter.timeLeft()))
	}
	if longest == 0 {
		return reservation{}, nil, nil
	}
	if r.amount > 0 {
		r.id = rand.Text() + "-" + strconv.FormatInt(time.Now().Add(longest).UnixMilli(), 10)
	}

	var taken []*rediscaps.Reservation
	others := make([]uint64, len(m.counters))
	for i := 0; i < len(m.counters) && err == nil; i++ {
		var hold *rediscaps.Reservation
		hold, others[i], err = m.hold(ctx, &m.counters[i], r, ttl)
		taken = append(taken, hold)
	}
	if err == nil {
		err = m.read(ctx)
		for i := range m.counters {
			m.counters[i].used += others[i]
		}
		refusing = m.refusing(c.delta)
	} else if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
		refusing, err = m.limit(refusal.Counter.Key.Limit), nil
	}
	if err == nil && refusing == nil {
		return r, nil, nil
	}
	for _, hold := range taken {
		_ = hold.Cancel(ctx) // It is retried in the background.
	}
	return reservation{}, refusing, err
}

// hold takes r's amount on one counter, and returns how much the earlier holds have.
func (m *match) hold(ctx context.Context, c *counter, r reservation, ttl time.Duration) (hold *rediscaps.Reservation, others uint64, err error) {
	if !c.stored() {
		return nil, 0, nil
	}
	var held []rediscaps.Counter
	if req := rediscaps.For(tenant).With(c.limit.Identity, c.values); r.amount == 0 {
		held, err = m.holds.Counters(ctx, req)
	} else {
		lease := max(time.Millisecond, min(ttl, c.timeLeft()).Truncate(time.Millisecond))
		hold, err = m.holds.Reserve(ctx, req.N(amountOf(r.amount)).ID(holdID(r.id, c)).Lease(lease))
		held = hold.Counters()
	}
	if len(held) > 0 { // A reload may just have removed the limit.
		others = unsigned(held[0].Reserved - amountOf(r.amount))
	}
	return hold, others, err
}

func holdID(reservationID string, c *counter) string { return reservationID + "-" + c.limit.Identity }

// commit counts the call's delta whatever the id, and reports whether it has released a hold.
func (s *service) commit(ctx context.Context, c *call, id string) (released bool, _ error) {
	m, err := s.report(ctx, c)
	if err != nil || !mayBeHeld(id) {
		return false, err
	}
	// A failure is no error from here on: the caller would count again, and the hold ends by itself.
	for i := range m.counters {
		if hold, err := m.holds.Resume(ctx, rediscaps.For(tenant).ID(holdID(id, &m.counters[i]))); err == nil {
			released = hold.Commit(ctx) == nil || released
		}
	}
	return released, nil
}

// mayBeHeld reports whether id has the form of a reservation's, and its time has not passed.
func mayBeHeld(id string) bool {
	_, ends, _ := strings.Cut(id, "-")
	millis, err := strconv.ParseInt(ends, 10, 64)
	return err == nil && time.Now().UnixMilli() <= millis
}
