package echocaps_test

import (
	"context"
	"errors"
	"net/http"
	"testing"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/examples/frameworks/echocaps"
	"github.com/rediscaps/rediscaps/examples/frameworks/internal/recipetest"
)

func tenantOf(c *echo.Context) (rediscaps.Request, error) {
	if tenant := c.Request().Header.Get(recipetest.TenantHeader); tenant != "" {
		return rediscaps.For(tenant), nil
	}
	return rediscaps.Request{}, rediscaps.WithStatus(errors.New("no tenant"), http.StatusUnauthorized)
}

func createIn(table *capstest.Table) echo.HandlerFunc {
	return func(c *echo.Context) error {
		table.Insert(rediscaps.For(c.Request().Header.Get(recipetest.TenantHeader)))
		return c.NoContent(http.StatusCreated)
	}
}

func ExampleLimit() {
	recipetest.Demo(func(projects *rediscaps.CountLimiter, table *capstest.Table) http.Handler {
		e := echo.New()
		e.POST("/projects", createIn(table), echocaps.Limit(projects, tenantOf))
		return e
	})
	// Output:
	// 201
	// 402
}

func TestLimit(t *testing.T) {
	recipetest.Run(t, func(projects *rediscaps.CountLimiter, table *capstest.Table) http.Handler {
		e := echo.New()
		e.Use(middleware.Recover(), echocaps.Limit(projects, tenantOf))
		e.POST("/projects", createIn(table))
		e.POST("/written", func(c *echo.Context) error { return c.String(http.StatusConflict, "taken") })
		e.POST("/returned", func(*echo.Context) error { return echo.ErrBadRequest })
		e.POST("/error", func(*echo.Context) error { return errors.New("failed") })
		e.POST("/status", func(*echo.Context) error { return rediscaps.WithStatus(errors.New("gone"), http.StatusGone) })
		e.POST("/canceled", func(*echo.Context) error { return context.Canceled })
		e.POST("/timeout", func(*echo.Context) error { return context.DeadlineExceeded })
		e.POST("/504", func(c *echo.Context) error { return c.NoContent(http.StatusGatewayTimeout) })
		e.POST("/hangup", func(c *echo.Context) error {
			recipetest.HangUp(c.Request(), table)
			return nil
		})
		e.POST("/panic", func(*echo.Context) error { panic("failed") })
		return e
	}, map[string]int{"/written": 409, "/returned": 400, "/error": 500, "/status": 410, "/canceled": 499, "/panic": 500})
}

func TestLimitPassesItsContextOn(t *testing.T) {
	recipetest.RunWork(t, func(limiter *rediscaps.CountLimiter, work http.HandlerFunc, after func(*http.Request)) http.Handler {
		outer := func(next echo.HandlerFunc) echo.HandlerFunc {
			return func(c *echo.Context) error {
				defer func() { after(c.Request()) }()
				return next(c)
			}
		}
		e := echo.New()
		e.POST("/work", func(c *echo.Context) error {
			work(c.Response(), c.Request())
			return c.Request().Context().Err()
		}, outer, echocaps.Limit(limiter, tenantOf))
		return e
	})
}
