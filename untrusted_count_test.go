package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Without an observer, lua/reserve.lua reads the fewest fields. Each case here leaves
// Redis showing room that is not there, for a reason that the script must still notice.
func TestACountThatCannotBeTrustedGrantsNothing(t *testing.T) {
	t.Parallel()
	set := func(field, value string) func(*rig.Process) {
		return func(p *rig.Process) {
			require.NoError(t, p.Shop.Admin.HSet(t.Context(), p.Shop.Keys()[0], field, value).Err())
		}
	}
	for name, spoil := range map[string]func(*rig.Process){
		"an old count":            func(p *rig.Process) { p.Shop.Advance(rig.RefreshEvery) },
		"a reset":                 resetAcme,
		"another server":          set("basis", "0badf00d/ 1 0 2"),
		"a count from the future": set("clock", "1"),
		"a negative bound":        set("bound", "-1"),
		"a broken bound":          set("bound", "0.5"),
		"a limit added anew": func(p *rig.Process) {
			require.NoError(t, p.SetLimits([]rediscaps.Limit{everyonesProjects}))
			require.NoError(t, p.SetLimits(p.Shop.Limits))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(2))
			for _, p := range []*rig.Process{s.Start(rig.Unobserved), s.Start(rig.Unobserved, s.WithPlans)} {
				s.Flush()
				s.Table.Delete(rig.Acme.N(2))
				p.MustCreate(rig.Acme, 1)
				s.Table.Insert(rig.Acme)
				spoil(p)
				p.MustRefuse(rig.Acme)
			}
		})
	}
}

func TestAnUnobservedCapKeepsToThePlanAndRecognizesAReplay(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(100))
	s.SetPlan("acme", 3)
	p := s.Start(rig.Unobserved, s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	p.MustReserve(rig.Acme)
	p.Last("reserve")()
	p.MustCreate(rig.Acme, 1)
	assert.EqualValues(t, 1, p.MustRefuse(rig.Acme).Counter.Reserved)
}
