package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

const (
	limitRequests = "requests_per_minute"
	limitTokens   = "tokens_per_minute" //nolint:gosec // a name, not a credential
	limitStreams  = "streams"
	limitBudget   = "tokens_per_month"

	// unitTokens names both limits on tokens, so that one NFor or Use serves them.
	unitTokens = "tokens"
)

// No limit has a Max, since the tenant's plan gives it.
var limits = []rediscaps.Limit{
	{Namespace: "gateway", Name: limitRequests, Window: time.Minute, Sliding: true},
	{Namespace: "gateway", Name: limitTokens, Window: time.Minute, Sliding: true, Unit: unitTokens},
	{Namespace: "gateway", Name: limitStreams, Concurrent: true},
	{Namespace: "gateway", Name: limitBudget, Period: rediscaps.Month, Unit: unitTokens},
}

type gateway struct {
	limiter *rediscaps.CountLimiter
	db      *database
	model   model
	log     *slog.Logger
}

// newGateway counts in Redis, or with a nil client in this process.
func newGateway(db *database, rdb *redis.Client, model model, log *slog.Logger) (*gateway, error) {
	g := &gateway{db: db, model: model, log: log}
	cfg := rediscaps.CountConfig{
		Limits:     limits,
		MaxFunc:    db.planLimit,
		AnchorFunc: db.subscribedAt,
		SpentFunc:  db.tokensSpent,
		Observer:   rediscaps.Observers(g.warnNearBudget, rediscaps.SlogObserver(log)),
	}
	var err error
	if rdb == nil {
		g.limiter, err = rediscaps.NewLocalCountLimiter(cfg)
	} else {
		g.limiter, err = rediscaps.NewCountLimiter(rdb, cfg)
	}
	return g, err
}

// routes believes the tenant in the path. In your service, take it from authentication.
func (g *gateway) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{tenant}/completions", g.postCompletion)
	mux.HandleFunc("GET /{tenant}/usage", g.getUsage)
	return mux
}

// warnNearBudget warns a tenant whose real usage has reached 80% of its month. An
// observer must be quick, so a real one would queue a mail here, and not send it.
func (g *gateway) warnNearBudget(ctx context.Context, e rediscaps.Event) {
	c := e.Counter
	if c.Key.Limit != limitBudget || !e.Crossed(0.8) {
		return
	}
	text := fmt.Sprintf("%d of your %d tokens are used. The month ends at %s.", c.Used, c.Max, c.PeriodEnd.Format(time.RFC3339))
	if g.db.addWarning(c.Key.Tenant, c.PeriodEnd, text) {
		g.log.WarnContext(ctx, "a tenant is near its budget", "tenant", c.Key.Tenant, "used", c.Used, "max", c.Max)
	}
}
