// Package echocaps is a recipe to copy: a rediscaps count limit as echo v5
// middleware.
//
// CountLimiter.Middleware does not fit echo, which turns a handler's error into
// a status only after all middleware has returned. Behind echo.WrapMiddleware it
// takes such a failure for a success.
package echocaps

import (
	"bufio"
	"context"
	"net"
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/examples/frameworks/httpwork"
)

// Limit runs the handler if the request fits the limiter. The work has failed if
// the handler returns an error, writes a status of 400 or more, panics, or writes
// nothing after its context has ended. A hijacked connection is work until it is
// closed. The errors of requestOf and of the handler go to echo's error handler,
// with their [rediscaps.StatusCode] if echo knows none.
//
// c.Request().Context() is the context that limiter.Report needs. It is cancelled
// if a concurrent limit's slot is lost.
func Limit(limiter *rediscaps.CountLimiter, requestOf func(*echo.Context) (rediscaps.Request, error)) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			req, err := requestOf(c)
			if err != nil {
				return withEchoStatus(err)
			}
			response, err := echo.UnwrapResponse(c.Response())
			if err != nil {
				return err
			}
			var handlerErr error
			err = httpwork.Do(c.Request().Context(), limiter, req, func(ctx context.Context, socket *httpwork.Socket) httpwork.Result {
				outer, w := c.Request(), response.ResponseWriter
				c.SetRequest(outer.WithContext(ctx))
				response.ResponseWriter = hijacker{w, socket}
				defer func() {
					// ctx ends with Do, and the server removes only its own request's uploads.
					outer.MultipartForm, response.ResponseWriter = c.Request().MultipartForm, w
					c.SetRequest(outer)
				}()
				handlerErr = withEchoStatus(next(c))
				_, status := echo.ResolveResponseStatus(c.Response(), handlerErr)
				result := httpwork.Result{Status: status, Written: response.Committed}
				if status >= http.StatusBadRequest {
					result.Err = handlerErr
				}
				return result
			})
			if err != nil {
				rediscaps.WriteError(c.Response(), c.Request(), err)
				return nil
			}
			return handlerErr
		}
	}
}

type hijacker struct {
	http.ResponseWriter
	socket *httpwork.Socket
}

func (w hijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.socket.Hijack(w.ResponseWriter)
}

func (w hijacker) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// withEchoStatus keeps echo from answering 500 for an error that has a status of
// rediscaps's, such as one from [rediscaps.WithStatus].
func withEchoStatus(err error) error {
	status := rediscaps.StatusCode(err)
	if err == nil || status == http.StatusInternalServerError || echo.StatusCode(err) != 0 {
		return err
	}
	return echo.NewHTTPError(status, rediscaps.Explain(err)).Wrap(err)
}
