// Package gincaps is a recipe to copy: a rediscaps count limit as gin middleware.
//
// CountLimiter.Middleware does not fit gin, whose handlers write to the
// context's own writer. Behind an adapter it takes every failure for a success.
package gincaps

import (
	"bufio"
	"context"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/examples/frameworks/httpwork"
)

// Limit runs the rest of the chain if the request fits the limiter. The work has
// failed if a handler sets a status of 400 or more, calls c.Error, panics, or
// writes nothing after its context has ended. A hijacked connection is work
// until it is closed.
//
// c.Request.Context() is the context that limiter.Report needs. It is cancelled if
// a concurrent limit's slot is lost.
func Limit(limiter *rediscaps.CountLimiter, requestOf func(*gin.Context) (rediscaps.Request, error)) gin.HandlerFunc {
	return func(c *gin.Context) {
		req, err := requestOf(c)
		if err == nil {
			err = httpwork.Do(c.Request.Context(), limiter, req, func(ctx context.Context, socket *httpwork.Socket) httpwork.Result {
				earlier, outer, w := len(c.Errors), c.Request, c.Writer
				c.Request, c.Writer = outer.WithContext(ctx), hijacker{w, socket}
				defer func() {
					// ctx ends with Do, and the server removes only its own request's uploads.
					outer.MultipartForm, c.Request, c.Writer = c.Request.MultipartForm, outer, w
				}()
				c.Next()
				result := httpwork.Result{Status: c.Writer.Status(), Written: c.Writer.Written()}
				if len(c.Errors) > earlier {
					result.Err = c.Errors.Last()
				}
				return result
			})
		}
		if err != nil {
			c.Abort() // Or gin would go on to the handler.
			rediscaps.WriteError(c.Writer, c.Request, err)
		}
	}
}

type hijacker struct {
	gin.ResponseWriter
	socket *httpwork.Socket
}

func (w hijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.socket.Hijack(w.ResponseWriter)
}

func (w hijacker) Unwrap() http.ResponseWriter { return w.ResponseWriter }
