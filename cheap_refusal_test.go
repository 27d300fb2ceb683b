package rediscaps_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// A request that one limit is sure to refuse costs the database and Redis nothing for its other limits.

func TestARefusalByAFullLimitCountsNoNewCounter(t *testing.T) {
	t.Parallel()
	perUser := rig.SplitBy(rig.CapNamed("own", 5), "user")
	userWindow := rig.SplitBy(rig.Hourly(5), "user")
	userWindow.Name = "own"
	fulls := map[string]rediscaps.Limit{
		"window": rig.Hourly(1), "cap": rig.Projects(1), "global window": rig.AsGlobal(rig.Hourly(1)), "global cap": rig.AsGlobal(rig.Projects(1)),
	}
	others := map[string]rediscaps.Limit{
		"cap": perUser, "global cap": rig.AsGlobal(perUser), "shadow": rig.AsShadow(perUser), "window": userWindow,
	}
	for fullName, full := range fulls {
		for otherName, other := range others {
			for _, plans := range []bool{false, true} {
				t.Run(fmt.Sprintf("a full %s, a %s for each user, MaxFunc %t", fullName, otherName, plans), func(t *testing.T) {
					s := rig.NewShop(t, other, full)
					p := s.Start()
					if plans {
						p = s.Start(s.WithPlans)
					}
					p.MustCreate(rig.Acme.With("user", "first"), 1)
					calls, keys := s.Table.Calls(), len(s.Keys())
					s.Advance(rig.RecheckAfter) // The full counter is read again before it refuses.

					for _, err := range rig.Together(12, func(i int) error { return p.Create(rig.Acme.With("user", fmt.Sprint(i))) }) {
						var refusal *rediscaps.LimitError
						require.ErrorAs(t, err, &refusal)
						require.Equal(t, full.Name, refusal.Counter.Key.Limit)
					}
					assert.LessOrEqual(t, s.Table.Calls()-calls, 3, "calls of Counter")
					assert.LessOrEqual(t, len(s.Keys())-keys, 3, "new keys")
				})
			}
		}
	}
}

func TestAFullGlobalCapCountsNoNewTenant(t *testing.T) {
	t.Parallel()
	for _, flushed := range []bool{false, true} {
		s := rig.NewShop(t, rig.Projects(5), rig.AsGlobal(rig.CapNamed("all", 1)))
		p := s.Start()
		p.MustCreate(rig.Acme, 1)
		if flushed {
			s.Flush()
		}
		calls := s.Table.Calls()
		assert.Zero(t, rig.Granted(t, rig.Together(100, func(i int) error { return p.Create(rediscaps.For(fmt.Sprint(i))) })))
		assert.LessOrEqual(t, s.Table.Calls()-calls, 3)
		assert.LessOrEqual(t, len(s.Keys()), 3)
	}
}

func TestANewCounterIsCountedOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.Projects(2), rig.AsGlobal(rig.Projects(2))} {
		s := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 1), "user"), full)
		ann, bob, cy := rig.Acme.With("user", "ann"), rig.Acme.With("user", "bob"), rig.Acme.With("user", "cy")
		s.Table.Insert(bob)
		p := s.Start()
		p.MustCreate(ann, 1)
		assert.Equal(t, "projects", p.RefusedBy(bob))

		p.MustDelete(ann)
		assert.Equal(t, "own", p.RefusedBy(bob))
		p.MustCreate(cy, 1)
	}
}

func TestAFullLimitRefusesWhileCounterFails(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.Hourly(1), rig.AsGlobal(rig.Hourly(1)), rig.AsGlobal(rig.Projects(1))} {
		s := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 5), "user"), full)
		p := s.Start()
		p.MustCreate(rig.Acme.With("user", "ann"), 1)
		s.Table.SetError(rig.ErrDatabase)
		assert.Equal(t, full.Name, p.RefusedBy(rig.Acme.With("user", "bob")))
	}
}

func TestAFullShadowHidesNoCounter(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{rig.AsShadow(rig.Hourly(1)), rig.AsShadow(rig.AsGlobal(rig.Projects(1)))} {
		p := rig.NewShop(t, rig.SplitBy(rig.CapNamed("own", 1), "user"), full).Start()
		p.MustCreate(rig.Acme.With("user", "ann"), 1)
		p.MustCreate(rig.Acme.With("user", "bob"), 1)
		assert.Equal(t, "own", p.RefusedBy(rig.Acme.With("user", "bob")))
	}
}
