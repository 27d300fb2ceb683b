package link

import (
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// callScript runs the command in ARGV on the server of KEYS[1].
const callScript = "return redis.call(unpack(ARGV))"

// tryWrite removes a key beside key that never exists. A ping would not do: a
// replica, a paused primary or a proxy with no server answers that too.
func tryWrite(ctx context.Context, server redis.Cmdable, key string) error {
	err := server.Unlink(ctx, key+":probe").Err()
	if repliesWith(err, []string{hiddenCause}) {
		return tryWriteByScript(ctx, server, key)
	}
	return err
}

// tryWriteByScript is tryWrite in a form whose error Envoy passes on as it is.
func tryWriteByScript(ctx context.Context, server redis.Cmdable, key string) error {
	return server.Eval(ctx, callScript, []string{key + ":probe"}, "UNLINK", key+":probe").Err()
}

func (ln *lane) probeKey() string {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.lastKey
}

// server returns the client for the lane's server alone, if there is one.
func (ln *lane) server() *redis.Client {
	if detour := ln.detour.Load(); detour != nil {
		return detour
	}
	return ln.node
}

// probe tries the lane's server through the user's client.
func (ln *lane) probe(ctx context.Context) error {
	key := ln.probeKey()
	if server := ln.server(); server != nil {
		return tryWrite(ctx, server, key)
	}
	if ln.link.options != nil {
		return tryWrite(ctx, ln.link.client, key)
	}
	// No direct probe is possible, but go-redis has a second pool for pipelines,
	// which the application's blocking commands do not hold.
	_, err := ln.link.client.Pipelined(ctx, func(pipe redis.Pipeliner) error { return tryWrite(ctx, pipe, key) })
	return err
}

// probeDirectly tries the lane's server on a new connection, or where the client
// hides its options, as probe does.
func (ln *lane) probeDirectly(ctx context.Context) error {
	options := ln.options()
	if options == nil {
		return ln.probe(ctx)
	}
	checkTLS := ln.watchdog.lastReply.Load() == nil || ln.recovery.down.Load()
	return ln.watchdog.direct(options, checkTLS).run(ctx, func(ctx context.Context, server redis.Cmdable) error {
		return tryWrite(ctx, server, ln.probeKey())
	})
}

// options returns those of the client for the lane's server, or nil if they are hidden.
func (ln *lane) options() *redis.Options {
	if server := ln.server(); server != nil {
		return server.Options()
	}
	return ln.link.options
}

// hasConnections reports whether the client has any open to the lane's server.
func (ln *lane) hasConnections() bool {
	if server := ln.server(); server != nil {
		return server.PoolStats().TotalConns > 0
	}
	return ln.link.client.PoolStats().TotalConns > 0
}

// recovered reports whether the lane has a server to talk to again.
func (ln *lane) recovered(ctx context.Context) bool {
	if ln.link.router.reroute(ctx, ln) {
		return true
	}
	err := ln.link.probeWithTimeout(ctx, ln.probe)
	if fault := ln.link.faultOf(err); fault == faultTimeout || fault == faultBroken {
		// The server may be back while the application holds the whole pool, or
		// while it turns new connections away.
		err = ln.link.probeWithTimeout(ctx, ln.probeDirectly)
	}
	return ln.link.rulesOutOutage(err)
}

// rulesOutOutage reports whether a probe has succeeded, or failed for a reason
// that callers must hear of and not work around.
func (l *Link) rulesOutOutage(err error) bool {
	fault := l.faultOf(err)
	return fault == faultNone || fault == faultOther
}

// probeWithTimeout gives a probe one timeout, not counting the time for which the
// process is overloaded. It does not interrupt a probe that ignores its context.
func (l *Link) probeWithTimeout(ctx context.Context, probe func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		defer cancel()
		rounds := l.newRounds()
		defer rounds.stop()
		counted := 0
		for range longestWait * roundsPerTimeout {
			counts, open := rounds.next(ctx.Done())
			if counts {
				counted++
			}
			if !open || counted == roundsPerTimeout {
				return
			}
		}
	}()
	return probe(ctx)
}

// withGrace returns a context that ends some timeouts after ctx. A probe that is no
// longer needed runs to its end, since go-redis would count one that is cut short
// among the errors in the application's metrics.
func (l *Link) withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		_ = flight.Sleep(lasting, slowWait*l.timeout)
		cancel()
	})
	return lasting, func() {
		stop()
		cancel()
	}
}
