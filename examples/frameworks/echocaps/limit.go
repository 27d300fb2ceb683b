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
// the handler returns an error, writes a status of 400 or more, or panics. The
// errors of requestOf and of the handler go to echo's error handler.
func Limit(limiter *rediscaps.CountLimiter, requestOf func(*echo.Context) (rediscaps.Request, error)) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			req, err := requestOf(c)
			if err != nil {
				return err
			}
			var handlerErr error
			err = limiter.Do(c.Request().Context(), req, func(context.Context) error {
				handlerErr = next(c)
				if _, status := echo.ResolveResponseStatus(c.Response(), handlerErr); status >= http.StatusBadRequest {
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
