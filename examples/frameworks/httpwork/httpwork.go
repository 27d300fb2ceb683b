// Package httpwork is the part that the gin and echo recipes share: copy it with
// them. It runs a handler inside a limiter's Do, by the rules of
// CountLimiter.Middleware.
package httpwork

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"sync"

	"github.com/rediscaps/rediscaps"
)

// Result is how a handler has ended.
type Result struct {
	Status  int   // that it has written, or that the framework will
	Written bool  // the response has begun
	Err     error // that it gave the framework
}

// Do runs handle if req fits the limiter. It returns only an error that the handler
// has not answered: a refusal, a failure to decide, or the loss of a slot.
//
// The handler must hijack its connection through the Socket. Do then returns
// when that connection is closed, and closes it if the slot is lost.
func Do(ctx context.Context, limiter *rediscaps.CountLimiter, req rediscaps.Request, handle func(context.Context, *Socket) Result) error {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	var ran, lost bool
	err := limiter.Do(ctx, req, func(ctx context.Context) error {
		defer func() {
			if cause := recover(); cause != nil {
				if err, _ := cause.(error); errors.Is(err, http.ErrAbortHandler) {
					hangUp() // A ReverseProxy's client has left.
				}
				panic(cause)
			}
		}()
		ran = true
		socket := &Socket{ctx: ctx}
		result := handle(ctx, socket)
		if socket.closed != nil {
			<-socket.closed
		} else if ctx.Err() != nil && !result.Written {
			lost = errors.Is(context.Cause(ctx), rediscaps.ErrLeaseLost)
			return ctx.Err() // A failure is the safe guess: if it did create, the recount finds that.
		}
		return result.failure()
	})
	switch {
	case !ran:
		return err
	case lost:
		return rediscaps.ErrUnavailable // Or the client would get an empty 200.
	}
	return nil
}

func (r Result) failure() error {
	switch r.Status {
	case http.StatusRequestTimeout, 499, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return context.DeadlineExceeded // The write may still land, so a cap keeps its slot for a while.
	}
	if r.Status >= http.StatusBadRequest && r.Err == nil {
		return errors.New(http.StatusText(r.Status))
	}
	return r.Err
}

// Socket follows a hijacked connection, which can outlive its handler.
type Socket struct {
	ctx    context.Context //nolint:containedctx // it is the work's context
	closed chan struct{}   // nil unless hijacked
}

// Hijack takes over w's connection. The caller must close it.
func (s *Socket) Hijack(w http.ResponseWriter) (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, nil, err
	}
	s.closed = make(chan struct{})
	followed := &followedConn{Conn: conn, closed: sync.OnceFunc(func() { close(s.closed) })}
	context.AfterFunc(s.ctx, func() {
		if errors.Is(context.Cause(s.ctx), rediscaps.ErrLeaseLost) {
			_ = followed.Close()
		}
	})
	return followed, buffered, nil
}

type followedConn struct {
	net.Conn
	closed func()
}

func (c *followedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// CloseWrite lets a proxy pass on the end of one direction.
func (c *followedConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
