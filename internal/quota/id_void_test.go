package quota_test

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestALateRollbackLeavesAChargeThatARepeatWasToldOf(t *testing.T) {
	t.Parallel()
	call := rig.AcmeTokens(100).ID("call 1")
	for name, charge := range map[string]func(*rig.Process) error{
		"Spend":  func(p *rig.Process) error { return p.Spend(t.Context(), call) },
		"Record": func(p *rig.Process) error { return p.Record(t.Context(), call) },
	} {
		for _, ran := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", the global step ran: ", ran), func(t *testing.T) {
				g := rig.NewGateway(t, rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(1000)))
				first, p := g.Start(), g.Start(rig.LeaseOf(30*time.Second))
				first.MustUseTokens(1, 1)
				first.Once("reserve", func(send func() error) error { return send() })
				first.Once("reserve", func(send func() error) error {
					if first.SetDown(true); ran {
						_ = send()
					}
					return io.ErrUnexpectedEOF
				})
				require.ErrorIs(t, charge(first), rediscaps.ErrUnavailable)

				g.Advance(time.Minute)
				require.Equal(t, &rediscaps.DuplicateError{ID: "call 1"}, p.Spend(t.Context(), call))
				first.SetDown(false)
				first.DeliverPending()
				assert.Equal(t, rig.ByLimit{"hourly": 101, "budget": 101}, p.Taken(rig.Acme))
			})
		}
	}
}

func TestARepeatFinishesTheRollbackOfAProcessThatDied(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.InTokens(rig.Hourly(1000)), rig.AsGlobal(rig.TokenBudget(50)))
	dies, p := g.Start(), g.Start()
	dies.MustUseTokens(1, 1)
	dies.Once("apply", func(send func() error) error {
		defer dies.SetDown(true)
		return send()
	})
	require.ErrorIs(t, dies.Spend(t.Context(), rig.AcmeTokens(100).ID("call 1")), rediscaps.ErrLimitExceeded)

	require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(30).ID("call 1")))
	dies.SetDown(false)
	dies.DeliverPending()
	assert.Equal(t, rig.ByLimit{"hourly": 31, "budget": 31}, p.Taken(rig.Acme))
}
