package gincaps_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/examples/frameworks/gincaps"
	"github.com/rediscaps/rediscaps/examples/frameworks/internal/recipetest"
)

func init() { gin.SetMode(gin.TestMode) }

func tenantOf(c *gin.Context) (rediscaps.Request, error) {
	tenant := c.GetHeader(recipetest.TenantHeader)
	if tenant == "" {
		return rediscaps.Request{}, rediscaps.WithStatus(errors.New("no tenant"), http.StatusUnauthorized)
	}
	return rediscaps.For(tenant), nil
}

func createIn(table *capstest.Table) gin.HandlerFunc {
	return func(c *gin.Context) {
		table.Insert(rediscaps.For(c.GetHeader(recipetest.TenantHeader)))
		c.Status(http.StatusCreated)
	}
}

func ExampleLimit() {
	recipetest.Demo(func(projects *rediscaps.CountLimiter, table *capstest.Table) http.Handler {
		router := gin.New()
		router.POST("/projects", gincaps.Limit(projects, tenantOf), createIn(table))
		return router
	})
	// Output:
	// 201
	// 402
}

func TestLimit(t *testing.T) {
	renderErrors := func(c *gin.Context) {
		if c.Next(); len(c.Errors) > 0 {
			c.Status(http.StatusBadGateway)
		}
	}
	recipetest.Run(t, func(projects *rediscaps.CountLimiter, table *capstest.Table) http.Handler {
		router := gin.New()
		router.Use(gin.RecoveryWithWriter(io.Discard), renderErrors, gincaps.Limit(projects, tenantOf))
		router.POST("/projects", createIn(table))
		router.POST("/json", func(c *gin.Context) { c.JSON(http.StatusConflict, gin.H{"error": "taken"}) })
		router.POST("/unwritten", func(c *gin.Context) { c.Status(http.StatusBadRequest) })
		router.POST("/error", func(c *gin.Context) { _ = c.Error(errors.New("failed")) })
		router.POST("/timeout", func(c *gin.Context) { _ = c.Error(context.DeadlineExceeded) })
		router.POST("/504", func(c *gin.Context) { c.Status(http.StatusGatewayTimeout) })
		router.POST("/hangup", func(c *gin.Context) { recipetest.HangUp(c.Request, table) })
		router.POST("/panic", func(*gin.Context) { panic("failed") })
		return router
	}, map[string]int{"/json": 409, "/unwritten": 400, "/error": 502, "/panic": 500})
}

func TestLimitPassesItsContextOn(t *testing.T) {
	recipetest.RunWork(t, func(limiter *rediscaps.CountLimiter, work http.HandlerFunc, after func(*http.Request)) http.Handler {
		outer := func(c *gin.Context) {
			c.Next()
			after(c.Request)
		}
		router := gin.New()
		router.POST("/work", outer, gincaps.Limit(limiter, tenantOf), func(c *gin.Context) { work(c.Writer, c.Request) })
		return router
	})
}

func TestStreamWorksBehindMiddlewareAroundTheRouter(t *testing.T) {
	rate, err := rediscaps.NewCountLimiter(capstest.NewRedis(t).Client, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1, Window: time.Minute}},
	})
	require.NoError(t, err)
	router := gin.New()
	router.GET("/", func(c *gin.Context) {
		c.Stream(func(w io.Writer) bool {
			_, _ = io.WriteString(w, "streamed")
			return false
		})
	})
	limited := rate.Middleware(func(*http.Request) (rediscaps.Request, error) { return rediscaps.For("acme"), nil })
	response := httptest.NewRecorder()
	limited(router).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	assert.Equal(t, "streamed", response.Body.String())
}
