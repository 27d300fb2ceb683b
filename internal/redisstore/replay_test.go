package redisstore_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Reservations that are granted together share one field of the counter's hash, in
// which each has a letter: its seat.

const crowdSize = 300

// reserveCrowd makes so many reservations at once that most share their fields.
func reserveCrowd(t *testing.T, p *rig.Process) []*rediscaps.Reservation {
	p.MustAvailable(rig.Acme)
	crowd := make([]*rediscaps.Reservation, crowdSize)
	require.NoError(t, errors.Join(rig.Together(crowdSize, func(i int) (err error) {
		crowd[i], err = p.Reserve(context.Background(), rig.Acme.N(2))
		return err
	})...))
	require.Less(t, rig.ReservationsIn(p.Shop), crowdSize, "some share a field")
	return crowd
}

func TestReservationsThatShareAFieldEndOnTheirOwn(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1000))
	p := s.Start(rig.Unobserved)
	crowd := reserveCrowd(t, p)
	s.Advance(rig.Lease * 2 / 3)

	const commit, cancel, grow, extend, abandon, fates = 0, 1, 2, 3, 4, 5
	const each = crowdSize / fates
	require.NoError(t, errors.Join(rig.Together(crowdSize, func(i int) error {
		switch i % fates {
		case commit:
			s.Table.Insert(rig.Acme.N(2))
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
	c := p.CounterOf(rig.Acme, "projects")
	assert.Equal(t, []int64{2 * each, (3 + 2 + 2) * each}, []int64{c.Used, c.Reserved})

	s.Advance(rig.Lease * 2 / 3)
	assert.EqualValues(t, (3+2)*each, p.CounterOf(rig.Acme, "projects").Reserved, "a renewal keeps no neighbour alive")
	require.ErrorIs(t, crowd[abandon].Extend(t.Context()), rediscaps.ErrLeaseLost)

	calls := s.Table.Calls()
	require.NoError(t, errors.Join(rig.Together(crowdSize, func(i int) error {
		if i%fates == abandon {
			return nil
		}
		return crowd[i].Commit(t.Context())
	})...))
	assert.Equal(t, calls, s.Table.Calls(), "Redis still held them all, so none needed a recount")
	assert.Zero(t, rig.ReservationsIn(s))
}

func TestOnlyTheLostSeatsOfAFieldNeedARecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1000))
	p := s.Start(rig.Unobserved)
	crowd := reserveCrowd(t, p)

	lost := 0
	for key, fields := range s.Hashes() {
		for field, value := range fields {
			if strings.HasPrefix(field, "r:") && strings.Contains(value, "b") {
				require.NoError(t, s.Admin.HSet(t.Context(), key, field, strings.Replace(value, "b", "", 1)).Err())
				lost++
			}
		}
	}
	s.Table.SetError(rig.ErrDatabase) // So that every commit that needs a recount fails.
	errs := rig.Together(crowdSize, func(i int) error { return crowd[i].Commit(t.Context()) })
	assert.Len(t, slices.DeleteFunc(errs, func(err error) bool { return err == nil }), lost)
	assert.Positive(t, lost)
}

func TestACrowdWhoseCommandsAllRunTwiceGetsExactlyTheLimit(t *testing.T) {
	t.Parallel()
	const limit = 101
	s := rig.NewShop(t, rig.Projects(limit), rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 1000, Window: time.Hour})
	p := s.Start()
	for range 4 * crowdSize {
		p.Once("reserve", func(send func() error) error {
			_ = send()
			return send()
		})
	}
	assert.Equal(t, limit, rig.Granted(t, rig.Together(crowdSize, func(int) error { return p.Create(rig.Acme) })))
	assert.EqualValues(t, limit, p.CounterOf(rig.Acme, "rate").Used)
	assert.Zero(t, rig.ReservationsIn(s))
}

func TestAReserveThatRanBeforeNOSCRIPTIsStillAReplay(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(2)).Start()
	p.MustCreate(rig.Acme, 1)
	p.Once("reserve", func(send func() error) error {
		_ = send() // Its reply is lost in a failover, and the retry finds no script.
		return rig.ReplyError("NOSCRIPT No matching script")
	})
	p.MustCreate(rig.Acme, 1)
}

func TestSharedSeatsAreCommittedOnAFullServer(t *testing.T) {
	t.Parallel()
	s := rig.ShopOn(rig.OwnServer(t), rig.Projects(1000))
	p := s.Start(rig.RequireRedis)
	p.MustCreate(rig.Acme, 1)
	crowd := reserveCrowd(t, p)
	require.NoError(t, s.Proc.Do("CONFIG", "SET", "maxmemory", 1).Err())
	for _, r := range crowd {
		require.NoError(t, r.Commit(t.Context()))
	}
}
