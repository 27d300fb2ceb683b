package redisstore_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// testdata/format-credits-bucket.json is what testdata/writer left in a real server, in the namespaces "credited" and "bucket".
func TestStoredCreditsAndTokenBucketsAreReadWhole(t *testing.T) {
	t.Parallel()
	data, err := fs.ReadFile(rig.Module(), "testdata/format-credits-bucket.json")
	require.NoError(t, err)
	var file sampleFile
	require.NoError(t, json.Unmarshal(data, &file))
	want := map[string]string{
		"acme":            "175 used, 75 left",
		"acme, refunded":  "0 used, 250 left",
		"late":            "125 used, 125 left",
		"late, refunded":  "0 used, 250 left",
		"replayed":        "1 used, 109 left",
		"bucket":          "about 1500",
		"bucket refunded": "about 1000",
	}
	assert.Equal(t, want, readCreditsAndBucket(t, file))
	for key := range file.Keys {
		t.Run("without "+key, func(t *testing.T) {
			less := file
			less.Keys = maps.Clone(file.Keys)
			delete(less.Keys, key)
			assert.NotEqual(t, want, readCreditsAndBucket(t, less))
		})
	}
}

func readCreditsAndBucket(t *testing.T, file sampleFile) map[string]string {
	ctx, found := t.Context(), make(map[string]string)
	g := rig.NewGateway(t, rediscaps.Limit{Namespace: "credited", Name: "tokens", Max: 100, Period: rediscaps.Month})
	g.SetDate(file.SavedAt.Add(time.Second))
	g.SetAnchor(file.Anchor)
	for key, k := range file.Keys {
		if k.Fields == nil {
			require.NoError(t, g.Admin.Set(ctx, key, k.Value, 0).Err())
		} else {
			require.NoError(t, g.Admin.HSet(ctx, key, k.Fields).Err())
		}
		require.NoError(t, g.Admin.PExpire(ctx, key, time.Duration(k.TTL)*time.Millisecond).Err())
	}

	// The credits that had ended are put off, so that what they gave shows.
	withCredits := func(credits ...rediscaps.Credit) func(*rediscaps.CountConfig) {
		return func(cfg *rediscaps.CountConfig) {
			cfg.CreditFunc = func(context.Context, rediscaps.Key) ([]rediscaps.Credit, error) { return credits, nil }
		}
	}
	note := func(p *rig.Process, name, tenant string) {
		require.NoError(t, p.Refresh(ctx, rediscaps.For(tenant)))
		c := p.CounterOf(rediscaps.For(tenant), "tokens")
		found[name] = fmt.Sprintf("%d used, %d left", c.Used, c.Available())
	}
	p := g.Start(g.WithAnchor, withCredits(
		rediscaps.Credit{ID: "ended", Amount: 30, Starts: file.Anchor},
		rediscaps.Credit{ID: "year", Amount: 50, Starts: file.Anchor, Expires: file.Anchor.AddDate(1, 0, 0)},
		rediscaps.Credit{ID: "for ever", Amount: 70, Starts: file.Anchor},
	))
	for _, tenant := range []string{"acme", "late"} {
		note(p, tenant, tenant)
		require.NoError(t, p.Reset(ctx, rediscaps.Key{Namespace: "credited", Limit: "tokens", Tenant: tenant})) // It undoes the draws.
		note(p, tenant+", refunded", tenant)
	}
	bought := file.Anchor.AddDate(-1, 0, 0)
	note(g.Start(g.WithAnchor, withCredits(rediscaps.Credit{ID: "old", Amount: 40, Starts: bought}), func(cfg *rediscaps.CountConfig) {
		cfg.SpentFunc = func(_ context.Context, _ rediscaps.Key, start, end time.Time) (int64, error) {
			if bought.Before(start) || !bought.Before(end) {
				return 0, nil
			}
			return 130, nil
		}
	}), "replayed", "replayed")

	// A real server's clock goes on, and the bucket gains a token a second.
	bucket := g.Start(func(cfg *rediscaps.CountConfig) {
		cfg.Limits = []rediscaps.Limit{{Namespace: "bucket", Name: "calls", Max: 86400, Window: sampleDay, Refill: true}}
	})
	missing := func() string { return fmt.Sprint("about ", (bucket.CounterOf(rig.Acme, "calls").Used+99)/100*100) }
	found["bucket"] = missing()
	_ = bucket.Refund(ctx, rig.Acme.ID("first")) // It fails without the ID's key.
	found["bucket refunded"] = missing()
	return found
}
