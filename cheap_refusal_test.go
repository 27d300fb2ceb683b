package rediscaps_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// A request that one limit is sure to refuse costs the database and Redis nothing for its other limits.

func TestARefusalByAFullLimitCountsNoNewCounter(t *testing.T) {
	t.Parallel()
	perUser := splitBy(capNamed("own", 5), "user")
	userWindow := splitBy(hourly(5), "user")
	userWindow.Name = "own"
	fulls := map[string]rediscaps.Limit{
		"window": hourly(1), "cap": projects(1), "global window": asGlobal(hourly(1)), "global cap": asGlobal(projects(1)),
	}
	others := map[string]rediscaps.Limit{
		"cap": perUser, "global cap": asGlobal(perUser), "shadow": asShadow(perUser), "window": userWindow,
	}
	for fullName, full := range fulls {
		for otherName, other := range others {
			for _, plans := range []bool{false, true} {
				t.Run(fmt.Sprintf("a full %s, a %s for each user, MaxFunc %t", fullName, otherName, plans), func(t *testing.T) {
					s := newShop(t, other, full)
					p := s.start()
					if plans {
						p = s.start(s.withPlans)
					}
					p.mustCreate(acme.With("user", "first"), 1)
					calls, keys := s.table.Calls(), len(s.keys())
					s.advance(recheckAfter) // The full counter is read again before it refuses.

					for _, err := range together(12, func(i int) error { return p.create(acme.With("user", fmt.Sprint(i))) }) {
						var refusal *rediscaps.LimitError
						require.ErrorAs(t, err, &refusal)
						require.Equal(t, full.Name, refusal.Counter.Key.Limit)
					}
					assert.LessOrEqual(t, s.table.Calls()-calls, 3, "calls of Counter")
					assert.LessOrEqual(t, len(s.keys())-keys, 3, "new keys")
				})
			}
		}
	}
}

func TestAFullGlobalCapCountsNoNewTenant(t *testing.T) {
	t.Parallel()
	for _, flushed := range []bool{false, true} {
		s := newShop(t, projects(5), asGlobal(capNamed("all", 1)))
		p := s.start()
		p.mustCreate(acme, 1)
		if flushed {
			s.flush()
		}
		calls := s.table.Calls()
		assert.Zero(t, granted(t, together(100, func(i int) error { return p.create(rediscaps.For(fmt.Sprint(i))) })))
		assert.LessOrEqual(t, s.table.Calls()-calls, 3)
		assert.LessOrEqual(t, len(s.keys()), 3)
	}
}

func TestANewCounterIsCountedOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{projects(2), asGlobal(projects(2))} {
		s := newShop(t, splitBy(capNamed("own", 1), "user"), full)
		ann, bob, cy := acme.With("user", "ann"), acme.With("user", "bob"), acme.With("user", "cy")
		s.table.Insert(bob)
		p := s.start()
		p.mustCreate(ann, 1)
		assert.Equal(t, "projects", p.refusedBy(bob))

		p.mustDelete(ann)
		assert.Equal(t, "own", p.refusedBy(bob))
		p.mustCreate(cy, 1)
	}
}

func TestAFullLimitRefusesWhileCounterFails(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{hourly(1), asGlobal(hourly(1)), asGlobal(projects(1))} {
		s := newShop(t, splitBy(capNamed("own", 5), "user"), full)
		p := s.start()
		p.mustCreate(acme.With("user", "ann"), 1)
		s.table.SetError(errDatabase)
		assert.Equal(t, full.Name, p.refusedBy(acme.With("user", "bob")))
	}
}

func TestAFullShadowHidesNoCounter(t *testing.T) {
	t.Parallel()
	for _, full := range []rediscaps.Limit{asShadow(hourly(1)), asShadow(asGlobal(projects(1)))} {
		p := newShop(t, splitBy(capNamed("own", 1), "user"), full).start()
		p.mustCreate(acme.With("user", "ann"), 1)
		p.mustCreate(acme.With("user", "bob"), 1)
		assert.Equal(t, "own", p.refusedBy(acme.With("user", "bob")))
	}
}
