package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

func TestGrowingWorkKeepsAboutOneHoldForEachBucket(t *testing.T) {
	target := &Target{Rule: &Rule{Rule: store.Rule{Kind: store.Sliding, Window: time.Minute}}, Key: "key"}
	var holds []Hold
	for second := range time.Duration(600) {
		next := Hold{Target: target, Amount: 1, Ticket: store.Ticket{Charged: true, At: second * time.Second}}
		holds, _ = new(Admitter).Renew(t.Context(), holds, []Hold{next})
	}
	var total int64
	for _, h := range holds {
		total += h.Amount
	}
	require.EqualValues(t, 600, total)
	require.Len(t, holds, 32, "30 buckets, the current one, and all that are past")
}
