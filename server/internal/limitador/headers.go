package limitador

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/rediscaps/rediscaps/server/internal/rls"
)

// rateLimitHeaders returns the headers of the IETF's draft 03, sorted by key. It sorts the counters.
func rateLimitHeaders(counters []counter) []rls.Header {
	if len(counters) == 0 {
		return nil
	}
	// Of counters that are equally full, the client has to wait for the last to reset.
	slices.SortStableFunc(counters, func(a, b counter) int {
		return cmp.Or(cmp.Compare(a.remaining(), b.remaining()), cmp.Compare(b.timeLeft(), a.timeLeft()))
	})
	first := &counters[0]
	policies := strconv.AppendUint(nil, first.limit.Max, 10)
	for _, c := range counters {
		policies = fmt.Appendf(policies, ", %d;w=%d", c.limit.Max, c.limit.Seconds)
		if c.limit.Name != nil {
			policies = fmt.Appendf(policies, `;name="%s"`, strings.Map(quotable, *c.limit.Name))
		}
	}
	return []rls.Header{
		{Key: "X-RateLimit-Limit", Value: string(policies)},
		{Key: "X-RateLimit-Remaining", Value: strconv.FormatUint(first.remaining(), 10)},
		{Key: "X-RateLimit-Reset", Value: strconv.FormatInt(int64(first.timeLeft()/time.Second), 10)},
	}
}

// quotable replaces what would end a quoted string or a header.
func quotable(r rune) rune {
	switch {
	case r == '"':
		return '\''
	case r == '\\' || unicode.IsControl(r):
		return ' '
	}
	return r
}
