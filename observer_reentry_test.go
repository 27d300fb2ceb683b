package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// startReadingBack starts a process whose observer reads acme's counters when it is
// told of op, as one that sends a warning would. The channel gets each result.
func (s *shop) startReadingBack(op rediscaps.Op, option func(*rediscaps.CountConfig)) (p *process, read <-chan error) {
	results := make(chan error, 1)
	p = s.start(option, func(cfg *rediscaps.CountConfig) {
		cfg.Observer = func(_ context.Context, e rediscaps.Event) {
			if e.Op == op {
				_, err := p.Counters(s.t.Context(), acme)
				results <- err
			}
		}
	})
	return p, results
}

func TestAnObserverMayCallTheLimiterAboutALateSettlement(t *testing.T) {
	t.Parallel()
	budget := rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 10, Period: rediscaps.Month}
	p, read := newShop(t, budget).startReadingBack(rediscaps.OpSettle, func(cfg *rediscaps.CountConfig) { cfg.Lease = time.Hour })
	r := p.mustReserve(acme)
	p.setDown(true)
	require.NoError(t, r.Commit(t.Context()))
	p.setDown(false)
	require.NoError(t, receive(t, read))
}
