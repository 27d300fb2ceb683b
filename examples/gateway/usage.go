package main

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/rediscaps/rediscaps"
)

type usagePage struct {
	Limits  map[string]usage `json:"limits"`
	Warning string           `json:"warning,omitempty"`
}

type usage struct {
	Used     int64     `json:"used"`
	Reserved int64     `json:"reserved,omitempty"` // the estimates of the streams in flight
	Max      int64     `json:"max"`
	RenewsAt time.Time `json:"renews_at,omitzero"`
}

func (g *gateway) getUsage(w http.ResponseWriter, r *http.Request) {
	tenant := r.PathValue("tenant")
	counters, err := g.limiter.Counters(r.Context(), rediscaps.For(tenant))
	if err != nil {
		rediscaps.WriteError(w, r, err)
		return
	}
	page := usagePage{Limits: map[string]usage{}}
	for _, c := range counters {
		line := usage{Used: c.Used, Reserved: c.Reserved, Max: c.Max, RenewsAt: c.PeriodEnd}
		if c.Concurrent {
			line.Used, line.Reserved = c.Reserved, 0
		}
		if c.Key.Limit == limitBudget {
			page.Warning = g.db.warning(tenant, c.PeriodEnd)
		}
		page.Limits[c.Key.Limit] = line
	}
	w.Header().Set("Content-Type", "application/json")
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	_ = encoder.Encode(page) // It fails only when the client has gone.
}
