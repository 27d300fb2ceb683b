package rediscaps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestResetEndsAWindow(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 2, func(t *testing.T, p *process) {
		p.mustCreate(acme, 2)
		p.shop.advance(30 * time.Minute)
		require.NoError(t, p.Reset(t.Context(), p.mustRefuse(acme).Counter.Key))
		assert.Empty(t, listedUse(t, p.List(t.Context())))
		p.mustCreate(acme, 2)
		assert.Equal(t, 60, minutesLeft(p.mustRefuse(acme).RetryAfter))
	})
}

func TestResetRecountsACapAndKeepsItsReservations(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(4))
	p := s.start()
	p.mustCreate(acme, 2)
	r := p.mustReserve(acme)
	s.table.Delete(acme)

	resetAcme(s.start())
	p.mustCreate(acme, 2)
	p.mustRefuse(acme)
	require.NoError(t, r.Extend(t.Context()))
}

func TestResetConcernsOneCounter(t *testing.T) {
	t.Parallel()
	everyone := asGlobal(hourly(9))
	everyone.Name = "all"
	s := newShop(t, splitBy(hourly(9), "user"), everyone)
	p, ann, bob := s.start(), acme.With("user", "ann"), acme.With("user", "bob")
	require.NoError(t, p.Reset(t.Context(), shopKey("all", "")))
	assert.Empty(t, s.keys(), "it creates no key")
	p.mustCreate(ann, 1)
	p.mustCreate(bob, 2)

	require.NoError(t, p.Reset(t.Context(), shopKey("hourly", "acme").With("user", "ann")))
	assert.Equal(t, byLimit{"hourly": 0, "all": 3}, p.taken(ann))
	require.NoError(t, p.Reset(t.Context(), shopKey("all", "")))
	assert.Equal(t, byLimit{"hourly": 2, "all": 0}, p.taken(bob))
}

func TestResetRefusesAKeyThatFitsNoLimit(t *testing.T) {
	t.Parallel()
	p := newShop(t, splitBy(hourly(9), "user"), asGlobal(projects(9))).start()
	good := shopKey("hourly", "acme").With("user", "ann")
	for name, key := range map[string]rediscaps.Key{
		"zero":                {},
		"another namespace":   {Namespace: "mall", Limit: "projects"},
		"an unknown limit":    shopKey("daily", "acme"),
		"no tenant":           shopKey("hourly", "").With("user", "ann"),
		"a tenant too many":   shopKey("projects", "acme"),
		"no variable":         shopKey("hourly", "acme"),
		"a variable too many": good.With("zone", "eu"),
	} {
		require.ErrorIs(t, p.Reset(t.Context(), key), rediscaps.ErrInvalid, name)
	}
	p.setDown(true)
	require.ErrorIs(t, p.Reset(t.Context(), good), rediscaps.ErrUnavailable)
}
