package main

import (
	"context"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
)

// plan has the Max of each limit, by name.
type plan map[string]int64

var (
	trialPlan = plan{limitRequests: 10, limitTokens: 1000, limitStreams: 1, limitBudget: 150}
	teamPlan  = plan{limitRequests: 60, limitTokens: 5000, limitStreams: 3, limitBudget: 1_000_000}
)

type subscription struct {
	plan  plan
	began time.Time // in the tenant's time zone, which its billing dates follow
}

// database stands in for the source of truth.
type database struct {
	subscriptions map[string]subscription // by tenant; never changed

	mu       sync.Mutex
	usage    map[string][]usageRow // by tenant
	warnings map[billingMonth]string
}

type usageRow struct {
	ended  time.Time
	tokens int64
}

type billingMonth struct {
	tenant string
	end    int64 // Unix time
}

func newDatabase(subscriptions map[string]subscription) *database {
	return &database{subscriptions: subscriptions, usage: map[string][]usageRow{}, warnings: map[billingMonth]string{}}
}

func sampleDatabase() (*database, error) {
	berlin, err := time.LoadLocation("Europe/Berlin")
	if err != nil {
		return nil, err
	}
	return newDatabase(map[string]subscription{
		"acme":  {teamPlan, time.Date(2026, time.January, 31, 9, 30, 0, 0, berlin)},
		"trial": {trialPlan, time.Date(2026, time.March, 12, 0, 0, 0, 0, time.UTC)},
	}), nil
}

// subscriptionOf gives ErrNotFound for an unknown tenant, which reaches the client as a 404.
func (db *database) subscriptionOf(tenant string) (subscription, error) {
	s, ok := db.subscriptions[tenant]
	if !ok {
		return s, rediscaps.ErrNotFound
	}
	return s, nil
}

// planLimit is the limiter's MaxFunc.
func (db *database) planLimit(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
	s, err := db.subscriptionOf(key.Tenant)
	return s.plan[limit.Name], err
}

// subscribedAt is the limiter's AnchorFunc.
func (db *database) subscribedAt(_ context.Context, key rediscaps.Key) (time.Time, error) {
	s, err := db.subscriptionOf(key.Tenant)
	return s.began, err
}

// tokensSpent is the limiter's SpentFunc:
//
//	SELECT sum(tokens) FROM usage WHERE tenant = $1 AND ended >= $2 AND ended < $3
func (db *database) tokensSpent(_ context.Context, key rediscaps.Key, start, end time.Time) (total int64, err error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, row := range db.usage[key.Tenant] {
		if !row.ended.Before(start) && row.ended.Before(end) {
			total += row.tokens
		}
	}
	return total, nil
}

// recordUsage dates a call by its end, since that is the period that a budget charges.
func (db *database) recordUsage(tenant string, tokens int64) {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.usage[tenant] = append(db.usage[tenant], usageRow{ended: time.Now(), tokens: tokens})
}

// addWarning keeps a month's first warning, and reports whether this is it.
// Crossed can repeat, after a loss of data or a change of plan.
func (db *database) addWarning(tenant string, monthEnd time.Time, text string) bool {
	db.mu.Lock()
	defer db.mu.Unlock()
	month := billingMonth{tenant, monthEnd.Unix()}
	if db.warnings[month] != "" {
		return false
	}
	db.warnings[month] = text
	return true
}

func (db *database) warning(tenant string, monthEnd time.Time) string {
	db.mu.Lock()
	defer db.mu.Unlock()
	return db.warnings[billingMonth{tenant, monthEnd.Unix()}]
}
