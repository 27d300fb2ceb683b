package api

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

const (
	// maxLiveCredits is the most that a limiter takes for one counter.
	maxLiveCredits = 1000

	// changeTimeout bounds a change that goes on after its client has hung up.
	changeTimeout = 100 * time.Second
)

func (s *Service) getTenant(w http.ResponseWriter, r *http.Request, c *call) error {
	record, err := s.records.Get(r.Context(), c.name, c.tenant)
	if err != nil {
		return err
	}
	return writeOK(w, record)
}

// change stores a change of the record, and answers once it holds on all replicas.
func (s *Service) change(w http.ResponseWriter, r *http.Request, c *call, f func(*tenants.Record, time.Time) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), changeTimeout)
	defer cancel()
	record, err := s.records.Update(ctx, c.name, c.tenant, f)
	if err != nil {
		return err
	}
	if err := c.limiter.RefreshTenant(ctx, c.tenant); err != nil {
		return problemf(http.StatusServiceUnavailable, "The change is stored, but may not hold yet, so send it again. The server's log has the cause.")
	}
	return writeOK(w, record)
}

// setTenant serves PUT, and PATCH as RFC 7396 has it: what is left out stays, and what is null goes.
func (s *Service) setTenant(w http.ResponseWriter, r *http.Request, c *call) error {
	var (
		plan       given[string]
		exceptions given[object[*tenants.Max]]
		anchor     given[instant]
	)
	if err := readBody(r, fields{"plan": &plan, "max": &exceptions, "anchor": &anchor}); err != nil {
		return err
	}
	if err := c.checkPlan(plan.value); err != nil {
		return err
	}
	for name, exception := range exceptions.value {
		switch l, err := c.limit(name); {
		case exception == nil: // It may be left from a limit that the file no longer has.
			if record, _ := s.records.Get(r.Context(), c.name, c.tenant); err != nil && !hasKey(record.Max, name) {
				return err
			}
		case err != nil:
			return err
		case l.Global:
			return invalidf("the limit %q is global, so no tenant has a max of its own", name)
		}
	}
	return s.change(w, r, c, func(record *tenants.Record, _ time.Time) error {
		whole := r.Method == http.MethodPut
		if whole || plan.ok {
			record.Plan = plan.value
		}
		if whole || anchor.ok {
			record.Anchor = anchor.value.Time
		}
		if whole || record.Max == nil || exceptions.ok && exceptions.value == nil {
			record.Max = map[string]tenants.Max{}
		}
		for name, exception := range exceptions.value {
			if delete(record.Max, name); exception != nil {
				record.Max[name] = *exception
			}
		}
		return nil
	})
}

func hasKey[V any](m map[string]V, key string) bool {
	_, ok := m[key]
	return ok
}

func erase(record *tenants.Record, _ time.Time) error {
	*record = tenants.Record{}
	return nil
}

func (s *Service) deleteTenant(w http.ResponseWriter, r *http.Request, c *call) error {
	return s.change(w, r, c, erase)
}

func (s *Service) putCredit(w http.ResponseWriter, r *http.Request, c *call) error {
	var (
		id              = pathValue(r, "id")
		name            string
		n               amount
		starts, expires instant
	)
	if err := cmp.Or(checkID("id", id), readBody(r, fields{"limit": &name, "amount": &n, "starts": &starts, "expires": &expires})); err != nil {
		return err
	}
	switch l, err := c.limit(name); {
	case err != nil:
		return err
	case l.Period == "":
		return invalidf("the limit %q has no period, and only a budget takes credits", name)
	case l.Global || len(l.Variables) > 0:
		return invalidf("the limit %q is global or has variables, and a credit needs one counter that is the tenant's", name)
	case n == 0:
		return invalidf(`a credit needs an "amount" of at least 1`)
	}
	return s.change(w, r, c, func(record *tenants.Record, now time.Time) error {
		earlier, repeated := record.Credits[id]
		credit := tenants.Credit{Limit: name, Amount: int64(n), Starts: cmp.Or(starts.Time, earlier.Starts, now), Expires: expires.Time}
		if repeated && earlier.Limit != name { // What it has given there would be given again here.
			return problemf(http.StatusConflict, "The credit %s is for the limit %q.", quote(id), earlier.Limit)
		} else if credit.Expired(credit.Starts) {
			return invalidf("the credit must expire after it starts, at %s", credit.Starts.Format(time.RFC3339))
		}
		if record.Credits == nil {
			record.Credits = map[string]tenants.Credit{}
		}
		record.Credits[id] = credit
		live := slices.DeleteFunc(slices.Collect(maps.Values(record.Credits)), func(c tenants.Credit) bool { return c.Limit != name || c.Expired(now) })
		if len(live) > maxLiveCredits {
			return invalidf("the tenant has %d credits for %q that have not expired, which is the most", maxLiveCredits, name)
		}
		return nil
	})
}

func (s *Service) deleteCredit(w http.ResponseWriter, r *http.Request, c *call) error {
	return s.change(w, r, c, func(record *tenants.Record, _ time.Time) error {
		delete(record.Credits, pathValue(r, "id"))
		return nil
	})
}

func (s *Service) reset(w http.ResponseWriter, r *http.Request) error {
	var (
		namespace string
		key       rediscaps.Key
		variables object[text]
	)
	if err := readBody(r, fields{"namespace": &namespace, "tenant": &key.Tenant, "limit": &key.Limit, "variables": &variables}); err != nil {
		return err
	}
	n, err := s.namespace(namespace)
	if err != nil {
		return err
	}
	switch l, err := n.limit(key.Limit); {
	case err != nil:
		return err
	case l.Global && key.Tenant != "":
		return invalidf("the limit %q is global: to reset it for all tenants, leave the tenant empty", l.Name)
	case !slices.Equal(slices.Sorted(maps.Keys(variables)), slices.Sorted(slices.Values(l.Variables))):
		return invalidf("a counter of the limit %q is named by the variables %q", l.Name, l.Variables)
	}
	key.Namespace = n.name
	for name, value := range variables {
		key = key.With(name, string(value))
	}
	if err := n.limiter.Reset(r.Context(), key); err != nil {
		return err
	}
	return writeOK(w, struct{}{})
}

func (s *Service) purge(w http.ResponseWriter, r *http.Request) error {
	var namespace, tenant string
	if err := readBody(r, fields{"namespace": &namespace, "tenant": &tenant}); err != nil {
		return err
	}
	n, err := s.namespace(namespace)
	if err := cmp.Or(err, checkID("tenant", tenant)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), changeTimeout)
	defer cancel()
	// The record goes first, so that no counter is left with a Max from it.
	if _, err := s.records.Update(ctx, n.name, tenant, erase); err != nil {
		return err
	}
	if err := n.limiter.PurgeTenant(ctx, tenant); err != nil {
		return err
	}
	return writeOK(w, struct{}{})
}

func (s *Service) nearest(w http.ResponseWriter, r *http.Request) error {
	n, err := s.namespace(pathValue(r, "namespace"))
	if err != nil {
		return err
	}
	n.limiter.AdminHandler().ServeHTTP(w, r)
	return nil
}
