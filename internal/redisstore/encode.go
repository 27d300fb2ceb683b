package redisstore

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Prepare implements [store.Store]. It writes the JSON that lua/counter.lua
// describes, less the closing brace, which appendRule adds.
func (s *Store) Prepare(r *store.Rule) {
	text := fmt.Sprintf(`{"kind":%q,"lease":%d,"refresh":%d,"ahead":%d,"recheck":%d,"timeout":%d,"keep":%d`,
		r.Kind.Name, r.Lease.Milliseconds(), r.RefreshEvery.Milliseconds(), r.RefreshAhead().Milliseconds(),
		r.RecheckAfter.Milliseconds(), r.Timeout.Milliseconds(), r.Keep.Milliseconds())
	switch {
	case !r.Dynamic:
		text += fmt.Sprintf(`,"base":"","max":%d`, maxToScript(r.Max))
	case r.Plans == "":
		text += fmt.Sprintf(`,"base":"%d"`, maxToScript(r.Max))
	default:
		text += fmt.Sprintf(`,"base":"%d:%s"`, maxToScript(r.Max), r.Plans)
	}
	if r.Window > 0 {
		text += fmt.Sprintf(`,"window":%d`, r.Window.Milliseconds())
	}
	if r.CreditFunc != nil {
		text += `,"credits":true`
	}
	if r.Calendar.Lifetime {
		text += `,"lifetime":true`
	}
	if r.Shadow {
		text += `,"shadow":true`
	}
	if r.Static {
		text += `,"static":true`
	}
	if r.Observed {
		text += `,"observed":true`
	}
	if r.Listing {
		text += `,"listing":true`
	}
	r.Prepared = text
}

func appendRule(text []byte, r *store.Rule) []byte {
	text = append(text, r.Prepared...)
	if !r.Added.IsZero() {
		if since := time.Since(r.Added); since < r.RefreshEvery {
			text = strconv.AppendInt(append(text, `,"since":`...), since.Microseconds(), 10)
		}
	}
	return append(text, '}')
}

// ruleTable numbers the rules of one script call, so that each is sent once.
type ruleTable []*store.Rule

func (t *ruleTable) number(r *store.Rule) int64 {
	for i, known := range *t {
		if known == r {
			return int64(i + 1)
		}
	}
	*t = append(*t, r)
	return int64(len(*t))
}

// json takes the time at which the server's last outage ended, if it has had one.
func (t ruleTable) json(recovered time.Time) []byte {
	text := append(make([]byte, 0, 192*len(t)), '[')
	for _, r := range t {
		text = appendRule(text, r)
		if r.Bypassed && !recovered.IsZero() && time.Since(recovered) < r.Keep {
			text = fmt.Appendf(text[:len(text)-1], `,"outage":%d}`, time.Since(recovered).Microseconds())
		}
		text = append(text, ',')
	}
	return closeArray(text)
}

// The busy scripts take one flat JSON array, because Redis decodes that far
// faster than as many arguments. Each element is appended with a comma.

func openArray(elements int) []byte { return append(make([]byte, 0, 64+24*elements), '[') }

func appendNumber(text []byte, n int64) []byte {
	return append(strconv.AppendInt(text, n, 10), ',')
}

func appendQuotedID(text []byte, id uint64) []byte {
	return append(appendID(append(text, '"'), id), '"', ',')
}

func closeArray(text []byte) []byte {
	return append(bytes.TrimSuffix(text, []byte(",")), ']')
}

// appendID adds the name of a reservation's field.
func appendID(text []byte, id uint64) []byte {
	return strconv.AppendUint(append(text, "r:"...), id, 32)
}

func newID() uint64 {
	return rand.Uint64() | 1 //nolint:gosec // it must be unique, not secret
}

// newNonce returns a random number that is short in a script's reply.
func newNonce() int64 {
	return 1 + rand.Int64N(1<<31) //nolint:gosec // as above
}

// The scripts write Unlimited as -1, since Lua cannot hold it.

func maxToScript(limit int64) int64 {
	if limit == store.Unlimited {
		return -1
	}
	return limit
}
