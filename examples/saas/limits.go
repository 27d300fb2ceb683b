package main

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

const namespace rediscaps.Namespace = "saas"

// The limits. Each is named for its column in the table of plans.
const (
	limitProjects = "projects"
	limitKeys     = "keys_per_user"
	limitFiles    = "files"
	limitStorage  = "storage_bytes"
	limitUpload   = "upload_bytes"
)

// attrUser is the variable that gives each user a counter of API keys.
const attrUser = "user"

// stores are what the service keeps in Redis.
type stores struct {
	projects, keys, files *rediscaps.CountLimiter
	uploads               *rediscaps.SizeLimiter
	projectCache          *rediscaps.HashStore[project]
}

func newStores(
	db database, rdb redis.UniversalClient,
	observer func(context.Context, rediscaps.Event), onError errorHandler,
) (stores, error) {
	var errs []error
	counted := func(limits ...rediscaps.Limit) *rediscaps.CountLimiter {
		limiter, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
			Limits: limits, Counter: db.count, MaxFunc: db.planLimit, Observer: observer, ErrorHandler: onError,
		})
		errs = append(errs, err)
		return limiter
	}
	// No Limit has a Max, since planLimit always gives one.
	uploads, uploadsErr := rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits:  []rediscaps.Limit{{Namespace: namespace, Name: limitUpload}},
		MaxFunc: db.planLimit, Observer: observer, ErrorHandler: onError,
	})
	cache, cacheErr := rediscaps.NewHashStore[project](rdb, rediscaps.HashConfig{
		Namespace: namespace, Name: "projects", TTL: time.Minute, Observer: observer,
	})
	all := stores{
		projects: counted(rediscaps.Limit{Namespace: namespace, Name: limitProjects}),
		keys:     counted(rediscaps.Limit{Namespace: namespace, Name: limitKeys, Variables: []string{attrUser}}),
		// One limiter, so that a file is charged to both or to neither.
		files: counted(
			rediscaps.Limit{Namespace: namespace, Name: limitFiles},
			rediscaps.Limit{Namespace: namespace, Name: limitStorage}),
		uploads:      uploads,
		projectCache: cache,
	}
	return all, errors.Join(append(errs, uploadsErr, cacheErr)...)
}

var countQueries = map[string]string{
	limitProjects: `SELECT count(*) FROM projects WHERE tenant = $1`,
	limitKeys:     `SELECT count(*) FROM api_keys WHERE tenant = $1 AND owner = $2`,
	limitFiles:    `SELECT count(*) FROM files WHERE tenant = $1`,
	limitStorage:  `SELECT CAST(coalesce(sum(size), 0) AS BIGINT) FROM files WHERE tenant = $1`,
}

// count is the limiters' Counter.
func (db database) count(ctx context.Context, key rediscaps.Key) (n int64, err error) {
	args := []any{key.Tenant}
	if key.Limit == limitKeys {
		args = append(args, key.Value(attrUser))
	}
	err = db.QueryRowContext(ctx, countQueries[key.Limit], args...).Scan(&n)
	return n, err
}

// planLimit is the limiters' MaxFunc. Its 404 for an unknown tenant reaches the
// client as it is.
func (db database) planLimit(ctx context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
	// The column is one of the constants above, and never a client's text.
	query := `SELECT p.` + limit.Name + ` FROM tenants t JOIN plans p ON p.name = t.plan WHERE t.name = $1`
	var most sql.NullInt64
	if err := db.QueryRowContext(ctx, query, key.Tenant).Scan(&most); err != nil {
		return 0, orNotFound(err, "tenant", key.Tenant)
	}
	if !most.Valid {
		return rediscaps.Unlimited, nil
	}
	return most.Int64, nil
}
