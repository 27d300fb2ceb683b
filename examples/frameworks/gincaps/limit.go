// Package gincaps is a recipe to copy: a rediscaps count limit as gin middleware.
//
// CountLimiter.Middleware does not fit gin, whose handlers write to the
// context's own writer. Behind an adapter it takes every failure for a success.
package gincaps

import (
	"context"
	"errors"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/rediscaps/rediscaps"
)

var errNotCreated = errors.New("the handler failed")

// Limit runs the rest of the chain if the request fits the limiter. The slot
// comes back if a handler sets a status of 400 or more, calls c.Error, panics,
// or writes nothing after its context has ended.
//
// c.Request.Context() is the context that limiter.Report needs. It is cancelled if
// a concurrent limit's slot is lost.
func Limit(limiter *rediscaps.CountLimiter, requestOf func(*gin.Context) (rediscaps.Request, error)) gin.HandlerFunc {
	return func(c *gin.Context) {
		req, err := requestOf(c)
		if err == nil {
			err = limiter.Do(c.Request.Context(), req, func(ctx context.Context) error {
				earlier, outer := len(c.Errors), c.Request
				c.Request = outer.WithContext(ctx)
				defer func() {
					// ctx ends with Do, and the server removes only its own request's uploads.
					outer.MultipartForm, c.Request = c.Request.MultipartForm, outer
				}()
				c.Next()
				// A failure is the safe guess: if it did create, the recount finds that.
				gaveUp := ctx.Err() != nil && !c.Writer.Written()
				if gaveUp && errors.Is(context.Cause(ctx), rediscaps.ErrLeaseLost) {
					return rediscaps.ErrUnavailable // Or the client would get an empty 200.
				}
				if c.Writer.Status() >= http.StatusBadRequest || len(c.Errors) > earlier || gaveUp {
					return errNotCreated
				}
				return nil
			})
		}
		if err != nil && !errors.Is(err, errNotCreated) {
			c.Abort() // Or gin would go on to the handler.
			rediscaps.WriteError(c.Writer, c.Request, err)
		}
	}
}
