package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	namePage = "GetOrLoadMany of 50"
	nameMGet = "MGET of 50 and decode"

	// pageTenants is the most tenants that get a page, since warming more would
	// take far longer than the run.
	pageTenants = 1000
)

var pageIDs = func() (ids []string) {
	for i := range 50 {
		ids = append(ids, strconv.Itoa(1000+i))
	}
	return ids
}()

func checkPage(page map[string]project, tenant int) error {
	if len(page) != len(pageIDs) {
		return fmt.Errorf("a page has %d of its %d ids", len(page), len(pageIDs))
	}
	first := page[pageIDs[0]]
	return first.belongsTo(tenant, nil)
}

func openPage(_ context.Context, e *env) (operation, error) {
	store, err := rediscaps.NewHashStore[project](e.goRedis(), rediscaps.HashConfig{Namespace: "shop", Name: "projects", TTL: time.Hour, Observer: e.events.observer()})
	return func(ctx context.Context, tenant int) error {
		tenant %= pageTenants
		page, err := store.GetOrLoadMany(ctx, e.tenants[tenant], pageIDs, func(_ context.Context, ids []string) (map[string]project, error) {
			rows := make(map[string]project)
			for _, id := range ids {
				rows[id] = e.loadProject(tenant)
			}
			return rows, nil
		})
		if err != nil {
			return err
		}
		return checkPage(page, tenant)
	}, err
}

// openMGet is the page as one would write it by hand, with short keys and no
// protection against stale values.
func openMGet(_ context.Context, e *env) (operation, error) {
	client := e.goRedis()
	fill := func(ctx context.Context, tenant int, keys []string) error {
		data, err := json.Marshal(e.loadProject(tenant))
		pipe := client.Pipeline()
		for _, key := range keys {
			pipe.Set(ctx, key, data, time.Hour)
		}
		_, execErr := pipe.Exec(ctx)
		return errors.Join(err, execErr)
	}
	return func(ctx context.Context, tenant int) error {
		tenant %= pageTenants
		keys := make([]string, len(pageIDs))
		for i, id := range pageIDs {
			keys[i] = "projects:" + e.tenants[tenant] + ":" + id
		}
		values, err := client.MGet(ctx, keys...).Result()
		if err != nil {
			return err
		}
		page := make(map[string]project, len(pageIDs))
		for i, value := range values {
			text, hit := value.(string)
			if !hit {
				return fill(ctx, tenant, keys)
			}
			var p project
			if err := json.Unmarshal([]byte(text), &p); err != nil {
				return err
			}
			page[pageIDs[i]] = p
		}
		return checkPage(page, tenant)
	}, nil
}
