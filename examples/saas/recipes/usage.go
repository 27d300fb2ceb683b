package recipes

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps"
)

func usageLines(ctx context.Context, limiter *rediscaps.CountLimiter, req rediscaps.Request) (lines []string, err error) {
	counters, err := limiter.Counters(ctx, req)
	if err != nil {
		return nil, err
	}
	for _, c := range counters {
		line := fmt.Sprintf("%s: %d", c.Key.Limit, c.Used)
		if c.Concurrent {
			line = fmt.Sprintf("%s: %d running", c.Key.Limit, c.Reserved)
		}
		if c.Max != rediscaps.Unlimited {
			line += fmt.Sprintf(" of %d", c.Max)
		}
		if !c.PeriodEnd.IsZero() {
			line += ", until " + c.PeriodEnd.Format(time.DateOnly)
		}
		lines = append(lines, line)
	}
	return lines, nil
}
