package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// startReadingBack starts a process whose observer reads acme's counters when it is
// told of op, as one that sends a warning would. The channel gets each result.
func startReadingBack(s *rig.Shop, op rediscaps.Op, option func(*rediscaps.CountConfig)) (p *rig.Process, read <-chan error) {
	results := make(chan error, 1)
	p = s.Start(option, func(cfg *rediscaps.CountConfig) {
		cfg.Observer = func(_ context.Context, e rediscaps.Event) {
			if e.Op == op {
				_, err := p.Counters(s.T.Context(), rig.Acme)
				results <- err
			}
		}
	})
	return p, results
}

func TestAnObserverMayCallTheLimiterAboutALateSettlement(t *testing.T) {
	t.Parallel()
	budget := rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 10, Period: rediscaps.Month}
	p, read := startReadingBack(rig.NewShop(t, budget), rediscaps.OpSettle, func(cfg *rediscaps.CountConfig) { cfg.Lease = time.Hour })
	r := p.MustReserve(rig.Acme)
	p.SetDown(true)
	require.NoError(t, r.Commit(t.Context()))
	p.SetDown(false)
	require.NoError(t, rig.Receive(t, read))
}
