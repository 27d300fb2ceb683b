package memstore

import (
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

const maxRises = 8

// rises tell when counts have raised a budget's usage, as in lua/rises.lua.
type rises []rise

// rise has the time of a minute's last one, and the budget's found before its first.
type rise struct{ at, found int64 }

func (rs rises) add(now, found int64) rises {
	const minute = int64(time.Minute / time.Millisecond)
	if last := len(rs) - 1; last >= 0 && rs[last].at/minute == now/minute {
		rs[last].at = now
	} else if rs = append(rs, rise{now, found}); len(rs) > maxRises {
		rs[1].found = rs[0].found
		return slices.Delete(rs, 0, 1)
	}
	return rs
}

// foundAt returns the budget's found at a time by the caller's clock, which may be ahead.
func (rs rises) foundAt(at int64) int64 {
	for _, r := range rs {
		if at < r.at+store.MostAhead.Milliseconds() {
			return r.found
		}
	}
	return store.Now
}
