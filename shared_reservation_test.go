package rediscaps_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Reservations that are granted together share one field of the counter's hash, in
// which each has a letter: its seat.

const crowdSize = 300

// reserveCrowd makes so many reservations at once that most share their fields.
func reserveCrowd(t *testing.T, p *process) []*rediscaps.Reservation {
	p.available(acme)
	crowd := make([]*rediscaps.Reservation, crowdSize)
	require.NoError(t, errors.Join(together(crowdSize, func(i int) (err error) {
		crowd[i], err = p.Reserve(context.Background(), acme.N(2))
		return err
	})...))
	require.Less(t, reservationsIn(p.shop), crowdSize, "some share a field")
	return crowd
}

func TestReservationsThatShareAFieldEndOnTheirOwn(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1000))
	p := s.start(unobserved)
	crowd := reserveCrowd(t, p)
	s.advance(lease * 2 / 3)

	const commit, cancel, grow, extend, abandon, fates = 0, 1, 2, 3, 4, 5
	const each = crowdSize / fates
	require.NoError(t, errors.Join(together(crowdSize, func(i int) error {
		switch i % fates {
		case commit:
			s.table.Insert(acme.N(2))
			return crowd[i].Commit(t.Context())
		case cancel:
			return crowd[i].Cancel(t.Context())
		case grow:
			return crowd[i].Grow(t.Context(), 1)
		case extend:
			return crowd[i].Extend(t.Context())
		}
		return nil
	})...))
	c := p.counter(acme, "projects")
	assert.Equal(t, []int64{2 * each, (3 + 2 + 2) * each}, []int64{c.Used, c.Reserved})

	s.advance(lease * 2 / 3)
	assert.EqualValues(t, (3+2)*each, p.counter(acme, "projects").Reserved, "a renewal keeps no neighbour alive")
	require.ErrorIs(t, crowd[abandon].Extend(t.Context()), rediscaps.ErrLeaseLost)

	calls := s.table.Calls()
	require.NoError(t, errors.Join(together(crowdSize, func(i int) error {
		if i%fates == abandon {
			return nil
		}
		return crowd[i].Commit(t.Context())
	})...))
	assert.Equal(t, calls, s.table.Calls(), "Redis still held them all, so none needed a recount")
	assert.Zero(t, reservationsIn(s))
}

func TestOnlyTheLostSeatsOfAFieldNeedARecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1000))
	p := s.start(unobserved)
	crowd := reserveCrowd(t, p)

	lost := 0
	for key, fields := range s.hashes() {
		for field, value := range fields {
			if strings.HasPrefix(field, "r:") && strings.Contains(value, "b") {
				require.NoError(t, s.admin.HSet(t.Context(), key, field, strings.Replace(value, "b", "", 1)).Err())
				lost++
			}
		}
	}
	s.table.SetError(errDatabase) // So that every commit that needs a recount fails.
	errs := together(crowdSize, func(i int) error { return crowd[i].Commit(t.Context()) })
	assert.Len(t, slices.DeleteFunc(errs, func(err error) bool { return err == nil }), lost)
	assert.Positive(t, lost)
}

func TestACrowdWhoseCommandsAllRunTwiceGetsExactlyTheLimit(t *testing.T) {
	t.Parallel()
	const limit = 101
	s := newShop(t, projects(limit), rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 1000, Window: time.Hour})
	p := s.start()
	for range 4 * crowdSize {
		p.once("reserve", func(send func() error) error {
			_ = send()
			return send()
		})
	}
	assert.Equal(t, limit, granted(t, together(crowdSize, func(int) error { return p.create(acme) })))
	assert.EqualValues(t, limit, p.counter(acme, "rate").Used)
	assert.Zero(t, reservationsIn(s))
}

func TestAReserveThatRanBeforeNOSCRIPTIsStillAReplay(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(2)).start()
	p.mustCreate(acme, 1)
	p.once("reserve", func(send func() error) error {
		_ = send() // Its reply is lost in a failover, and the retry finds no script.
		return replyError("NOSCRIPT No matching script")
	})
	p.mustCreate(acme, 1)
}

func TestSharedSeatsAreCommittedOnAFullServer(t *testing.T) {
	t.Parallel()
	s := shopOn(ownServer(t), projects(1000))
	p := s.start(requireRedis)
	p.mustCreate(acme, 1)
	crowd := reserveCrowd(t, p)
	require.NoError(t, s.proc.Do("CONFIG", "SET", "maxmemory", 1).Err())
	for _, r := range crowd {
		require.NoError(t, r.Commit(t.Context()))
	}
}
