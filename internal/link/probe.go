package link

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// tryWrite removes a key beside key that never exists. A ping would not do: a
// replica, a paused primary or a proxy with no server answers that too.
func tryWrite(ctx context.Context, server redis.Cmdable, key string) error {
	return server.Unlink(ctx, key+":probe").Err()
}

// tryWriteDirectly is tryWrite on a new connection to the server of a client with
// those options, past its pool and its hooks.
func tryWriteDirectly(ctx context.Context, options *redis.Options, key string) error {
	dialed, err := options.Dialer(ctx, options.Network, options.Addr)
	if err != nil {
		return err
	}
	conn := &probeConn{Conn: dialed}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })() // Nothing else ends a read.

	client := redis.NewClient(&redis.Options{
		Addr:   options.Addr,
		Dialer: func(context.Context, string, string) (net.Conn, error) { return conn, nil },

		Username:                     options.Username,
		Password:                     options.Password,
		CredentialsProvider:          options.CredentialsProvider,
		CredentialsProviderContext:   options.CredentialsProviderContext,
		StreamingCredentialsProvider: options.StreamingCredentialsProvider,
		OnConnect:                    options.OnConnect,
		DB:                           options.DB,

		Protocol: 2, DisableIdentity: true, PoolSize: 1, MaxRetries: -1, ReadTimeout: -1, WriteTimeout: -1,
	})
	defer func() { _ = client.Close() }()
	err = tryWrite(ctx, client, key)
	if rejection := conn.rejection(); rejection != nil {
		return rejection
	}
	return err
}

// probeConn keeps the start of what the server sends. A server that turns a
// connection away says why and closes it. go-redis takes that for the reply of a
// server without HELLO, goes on, and reports only the broken connection.
type probeConn struct {
	net.Conn
	start atomic.Pointer[string]
}

func (c *probeConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	if n > 0 && c.start.Load() == nil {
		c.start.Store(new(string(data[:n])))
	}
	return n, err
}

// rejection returns the reply by which the server turned the connection away, or nil.
func (c *probeConn) rejection() error {
	start := c.start.Load()
	if start == nil {
		return nil
	}
	line, _, _ := strings.Cut(*start, "\r\n")
	if reply := errorReply(strings.TrimPrefix(line, "-")); repliesWith(reply, rejections) {
		return reply
	}
	return nil
}

// errorReply is a [redis.Error].
type errorReply string

func (e errorReply) Error() string { return string(e) }
func (errorReply) RedisError()     {}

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
	options := ln.link.options
	if server := ln.server(); server != nil {
		options = server.Options()
	}
	if options == nil {
		return ln.probe(ctx)
	}
	return tryWriteDirectly(ctx, options, ln.probeKey())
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
	err := probe(ctx)
	if errors.Is(err, net.ErrClosed) && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
