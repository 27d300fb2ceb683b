package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

func TestGrowingWorkKeepsAboutOnePartForEachBucket(t *testing.T) {
	c := store.Counter{Rule: &store.Rule{Kind: store.Sliding, Window: time.Minute}}
	var parts []store.Part
	for second := range time.Duration(600) {
		next := store.Part{Counter: c, Amount: 1, Ticket: store.Ticket{Charged: true, At: second * time.Second}}
		parts, _ = new(Engine).renew(t.Context(), parts, []store.Part{next}, nil, 0)
	}
	var total int64
	for _, p := range parts {
		total += p.Amount
	}
	require.EqualValues(t, 600, total)
	require.Len(t, parts, 32, "30 buckets, the current one, and all that are past")
}
