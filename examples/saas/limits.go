package main

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

const namespace rediscaps.Namespace = "saas"

// The limits that limits.yaml must define.
const (
	limitProjects = "projects"
	limitKeys     = "keys_per_user"
	limitFiles    = "files"
	limitStorage  = "storage_bytes"
	limitExports  = "exports"
	limitUpload   = "upload_bytes"
)

// attrUser is the variable that gives each user a counter of API keys.
const attrUser = "user"

// stores are what the service keeps in Redis.
type stores struct {
	projects, keys, files, exports *rediscaps.CountLimiter
	uploads                        *rediscaps.SizeLimiter
	projectCache                   *rediscaps.HashStore[project]
}

func newStores(
	limits limitSets, db database, rdb redis.UniversalClient,
	observer func(context.Context, rediscaps.Event), onError errorHandler,
) (stores, error) {
	var errs []error
	counted := func(set []rediscaps.Limit) *rediscaps.CountLimiter {
		limiter, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
			Limits: set, PlanFunc: db.plan, Observer: observer, ErrorHandler: onError,
			Counter:   db.count,                               // for the caps
			SpentFunc: db.countExports, CreditFunc: db.topUps, // for the budget
		})
		errs = append(errs, err)
		return limiter
	}
	uploads, uploadsErr := rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits: limits.uploads, PlanFunc: db.plan, Observer: observer, ErrorHandler: onError,
	})
	cache, cacheErr := rediscaps.NewHashStore[project](rdb, rediscaps.HashConfig{
		Namespace: namespace, Name: "projects", TTL: time.Minute, Observer: observer,
	})
	all := stores{
		projects:     counted(limits.projects),
		keys:         counted(limits.keys),
		files:        counted(limits.files),
		exports:      counted(limits.exports),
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
