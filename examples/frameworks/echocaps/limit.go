// Package echocaps is a recipe to copy: a rediscaps count limit as echo v5
// middleware.
//
// CountLimiter.Middleware does not fit echo, which turns a handler's error into
// a status only after all middleware has returned. Behind echo.WrapMiddleware it
// takes such a failure for a success.
package echocaps

import (
	"context"
	"errors"
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/rediscaps/rediscaps"
)

var errNotCreated = errors.New("the handler failed")

// Limit runs the handler if the request fits the limiter. The slot comes back if
// the handler returns an error, writes a status of 400 or more, panics, or writes
// nothing after its context has ended. The errors of requestOf and of the handler
// go to echo's error handler, with their [rediscaps.StatusCode] if echo knows none.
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
			var handlerErr error
			err = limiter.Do(c.Request().Context(), req, func(ctx context.Context) error {
				outer := c.Request()
				c.SetRequest(outer.WithContext(ctx))
				defer func() {
					// ctx ends with Do, and the server removes only its own request's uploads.
					outer.MultipartForm = c.Request().MultipartForm
					c.SetRequest(outer)
				}()
				handlerErr = withEchoStatus(next(c))
				response, status := echo.ResolveResponseStatus(c.Response(), handlerErr)
				// A failure is the safe guess: if it did create, the recount finds that.
				gaveUp := ctx.Err() != nil && (response == nil || !response.Committed)
				if gaveUp && errors.Is(context.Cause(ctx), rediscaps.ErrLeaseLost) {
					handlerErr = nil
					return rediscaps.ErrUnavailable // Or the client would get an empty 200, or a 499.
				}
				if status >= http.StatusBadRequest || gaveUp {
					return errNotCreated
				}
				return nil
			})
			if err != nil && !errors.Is(err, errNotCreated) {
				rediscaps.WriteError(c.Response(), c.Request(), err)
			}
			return handlerErr
		}
	}
}

// withEchoStatus keeps echo from answering 500 for an error that has a status of
// rediscaps's, such as one from [rediscaps.WithStatus].
func withEchoStatus(err error) error {
	status := rediscaps.StatusCode(err)
	if err == nil || status == http.StatusInternalServerError || echo.StatusCode(err) != 0 {
		return err
	}
	return echo.NewHTTPError(status, rediscaps.Explain(err)).Wrap(err)
}
