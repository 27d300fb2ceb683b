package rediscaps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestResetEndsAWindow(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 2, func(t *testing.T, p *rig.Process) {
		p.MustCreate(rig.Acme, 2)
		p.Shop.Advance(30 * time.Minute)
		require.NoError(t, p.Reset(t.Context(), p.MustRefuse(rig.Acme).Counter.Key))
		assert.Empty(t, rig.ListedUse(t, p.List(t.Context())))
		p.MustCreate(rig.Acme, 2)
		assert.Equal(t, 60, minutesLeft(p.MustRefuse(rig.Acme).RetryAfter))
	})
}

func TestResetRecountsACapAndKeepsItsReservations(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(4))
	p := s.Start()
	p.MustCreate(rig.Acme, 2)
	r := p.MustReserve(rig.Acme)
	s.Table.Delete(rig.Acme)

	resetAcme(s.Start())
	p.MustCreate(rig.Acme, 2)
	p.MustRefuse(rig.Acme)
	require.NoError(t, r.Extend(t.Context()))
}

func TestResetConcernsOneCounter(t *testing.T) {
	t.Parallel()
	everyone := rig.AsGlobal(rig.Hourly(9))
	everyone.Name = "all"
	s := rig.NewShop(t, rig.SplitBy(rig.Hourly(9), "user"), everyone)
	p, ann, bob := s.Start(), rig.Acme.With("user", "ann"), rig.Acme.With("user", "bob")
	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("all", "")))
	assert.Empty(t, s.Keys(), "it creates no key")
	p.MustCreate(ann, 1)
	p.MustCreate(bob, 2)

	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("hourly", "acme").With("user", "ann")))
	assert.Equal(t, rig.ByLimit{"hourly": 0, "all": 3}, p.Taken(ann))
	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("all", "")))
	assert.Equal(t, rig.ByLimit{"hourly": 2, "all": 0}, p.Taken(bob))
}

func TestResetRefusesAKeyThatFitsNoLimit(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.SplitBy(rig.Hourly(9), "user"), rig.AsGlobal(rig.Projects(9))).Start()
	good := rig.ShopKey("hourly", "acme").With("user", "ann")
	for name, key := range map[string]rediscaps.Key{
		"zero":                {},
		"another namespace":   {Namespace: "mall", Limit: "projects"},
		"an unknown limit":    rig.ShopKey("daily", "acme"),
		"no tenant":           rig.ShopKey("hourly", "").With("user", "ann"),
		"a tenant too many":   rig.ShopKey("projects", "acme"),
		"no variable":         rig.ShopKey("hourly", "acme"),
		"a variable too many": good.With("zone", "eu"),
	} {
		require.ErrorIs(t, p.Reset(t.Context(), key), rediscaps.ErrInvalid, name)
	}
	p.SetDown(true)
	require.ErrorIs(t, p.Reset(t.Context(), good), rediscaps.ErrUnavailable)
}
