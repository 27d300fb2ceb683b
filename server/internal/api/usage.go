package api

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

// countersShown bounds the counters of one limit, which may have one for each user.
const countersShown = 20

// Usage is all that decides a tenant's requests.
type Usage struct {
	Record tenants.Record `json:"record"`
	Limits []LimitUsage   `json:"limits"`
}

// LimitUsage is one limit, with the counters of it that have the least left.
type LimitUsage struct {
	Limit    rediscaps.Limit     `json:"limit"`
	Counters []rediscaps.Counter `json:"counters"`
	More     int                 `json:"more,omitempty"` // how many are left out
}

func (u *LimitUsage) add(c rediscaps.Counter) {
	if slices.ContainsFunc(u.Counters, func(known rediscaps.Counter) bool { return known.Key == c.Key }) {
		return
	}
	at, _ := slices.BinarySearchFunc(u.Counters, c, func(a, b rediscaps.Counter) int {
		return cmp.Or(cmp.Compare(a.Available(), b.Available()), cmp.Compare(a.Key.String(), b.Key.String()))
	})
	if u.Counters = slices.Insert(u.Counters, at, c); len(u.Counters) > countersShown {
		u.Counters, u.More = u.Counters[:countersShown], u.More+1
	}
}

func (s *Service) usage(w http.ResponseWriter, r *http.Request, c *call) error {
	ctx := r.Context()
	record, err := s.records.Get(ctx, c.name, c.tenant)
	if err != nil {
		return err
	}
	// These are exact, and there even if they were never used. Those that depend on attributes must be listed.
	exact, err := c.limiter.Counters(ctx, rediscaps.For(c.tenant))
	if err != nil {
		return err
	}
	usage, byName := Usage{Record: record, Limits: make([]LimitUsage, len(c.limits))}, map[string]*LimitUsage{}
	listed := c.limiter.ListTenant(ctx, c.tenant)
	for i, l := range c.limits {
		usage.Limits[i], byName[l.Name] = LimitUsage{Limit: l, Counters: []rediscaps.Counter{}}, &usage.Limits[i]
		if l.Global && len(l.Variables)+len(l.Conditions) > 0 {
			listed = c.limiter.List(ctx)
		}
	}
	add := func(counter rediscaps.Counter) {
		if u := byName[counter.Key.Limit]; u != nil && (counter.Key.Tenant == c.tenant || counter.Key.Tenant == "") {
			u.add(counter)
		}
	}
	for _, counter := range exact {
		add(counter)
	}
	for counter, err := range listed {
		if err != nil {
			return err
		}
		add(counter)
	}
	return writeOK(w, usage)
}
