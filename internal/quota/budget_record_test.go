package quota_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Each event has a row and a Record. One of them comes at once, and the other any number of recounts later.
func TestRowsAndRecordsInAnyOrderCountOnce(t *testing.T) {
	t.Parallel()
	for seed := range rig.Seeds(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1_000_000)}, func(t *testing.T, g *rig.Gateway) {
				random := rand.New(rand.NewPCG(seed, 0))
				p := g.Start(g.WithTable, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery, cfg.RecheckAfter = time.Minute, time.Second })
				var (
					sum   int64
					later []func()
				)
				for range 5 + random.IntN(40) {
					switch what := random.IntN(8); {
					case what < 3:
						amount := 1 + random.Int64N(30)
						req := rig.AcmeTokens(amount)
						dated := req
						if random.IntN(4) > 0 {
							dated = req.At(g.Now())
						}
						first, second := func() { g.Table.Insert(req) }, func() { require.NoError(t, p.Record(t.Context(), dated)) }
						if random.Uint64N(2) < seed%3 {
							first, second = second, first
						}
						first()
						sum, later = sum+amount, append(later, second)
					case what < 6 && len(later) > 0:
						i := random.IntN(len(later))
						later[i]()
						later = slices.Delete(later, i, i+1)
					default:
						g.Advance(time.Duration(random.IntN(150)) * time.Second)
					}
				}
				for _, second := range later {
					second()
				}
				g.Advance(time.Minute)
				require.Equal(t, sum, p.Budget().Used)
			})
		})
	}
}

func TestARecordWhoseRowIsLateEatsNoUsageThatWasFoundLongBefore(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		g.Table.Insert(rig.AcmeTokens(400))
		for range 30 {
			g.Advance(2 * time.Minute)
			g.Table.Insert(rig.AcmeTokens(1))
			p.RecountAcme()
			require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(1).At(g.Now())))
		}
		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(400).At(g.Now())))
		require.InDelta(t, 830, p.Budget().Used, 1, "but for what the last count has found")
	})
}
