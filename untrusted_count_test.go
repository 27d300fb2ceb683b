package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Without an observer, lua/reserve.lua reads the fewest fields. Each case here leaves
// Redis showing room that is not there, for a reason that the script must still notice.
func TestACountThatCannotBeTrustedGrantsNothing(t *testing.T) {
	t.Parallel()
	set := func(field, value string) func(*process) {
		return func(p *process) {
			require.NoError(t, p.shop.admin.HSet(t.Context(), p.shop.keys()[0], field, value).Err())
		}
	}
	for name, spoil := range map[string]func(*process){
		"an old count":            func(p *process) { p.shop.advance(refreshEvery) },
		"a reset":                 resetAcme,
		"another server":          set("basis", "0badf00d/ 1 0 2"),
		"a count from the future": set("clock", "1"),
		"a negative bound":        set("bound", "-1"),
		"a broken bound":          set("bound", "0.5"),
		"a limit added anew": func(p *process) {
			require.NoError(t, p.SetLimits([]rediscaps.Limit{everyonesProjects}))
			require.NoError(t, p.SetLimits(p.shop.limits))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(2))
			for _, p := range []*process{s.start(unobserved), s.start(unobserved, s.withPlans)} {
				s.flush()
				s.table.Delete(acme.N(2))
				p.mustCreate(acme, 1)
				s.table.Insert(acme)
				spoil(p)
				p.mustRefuse(acme)
			}
		})
	}
}

func TestAnUnobservedCapKeepsToThePlanAndRecognizesAReplay(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(100))
	s.setPlan("acme", 3)
	p := s.start(unobserved, s.withPlans)
	p.mustCreate(acme, 1)
	p.mustReserve(acme)
	p.last("reserve")()
	p.mustCreate(acme, 1)
	assert.EqualValues(t, 1, p.mustRefuse(acme).Counter.Reserved)
}
