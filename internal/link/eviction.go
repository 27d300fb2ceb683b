package link

import (
	"context"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"
)

// OnEviction has notify called once, on a goroutine of its own, if a server that the
// link uses says that it may evict keys. Call it before the link's first use.
func (l *Link) OnEviction(notify func(error)) { l.onEviction = notify }

// checkEviction reads the policy of the lane's server in the background, until the
// server has told it or refused to.
func (ln *lane) checkEviction() {
	l := ln.link
	if l.onEviction == nil || l.evictionFound.Load() || !ln.evictionCheck.claim(recheckAfter) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), LongestWait(l.timeout))
		defer cancel()
		ask := func(ctx context.Context, server redis.Cmdable) error {
			info, err := server.Info(ctx, "memory").Result()
			if policy := evictionPolicy(info); policy != "" && !l.evictionFound.Swap(true) {
				l.onEviction(fmt.Errorf("redis has a maxmemory and the maxmemory-policy %s, so it may evict counters, "+
					"and their tenants can then pass their limits: use noeviction", policy))
			}
			return err
		}
		var err error
		if options := ln.options(); options != nil {
			err = ln.watchdog.direct(options, false).run(ctx, ask) // It takes nothing from the calls' pool.
		} else {
			err = ask(ctx, l.client)
		}
		if l.answered(err) && !turnsAway(err) {
			ln.evictionCheck.putOff(never)
		}
	}()
}

// evictionPolicy returns the policy in a reply to INFO, if that may evict keys.
func evictionPolicy(info string) string {
	field := func(name string) string {
		_, rest, _ := strings.Cut(info, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\n")
		return strings.TrimSpace(value)
	}
	if limit, policy := field("maxmemory"), field("maxmemory_policy"); limit != "" && limit != "0" && policy != "noeviction" {
		return policy
	}
	return ""
}
