package rediscaps

import (
	"slices"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// ruleSet is a limiter's limits at one moment, and finds the counters that a
// request or a key concerns. It is immutable.
type ruleSet struct {
	namespace Namespace
	defined   []Limit
	rules     []*store.Rule // one for each of those

	owners  string
	globals bool
	quick   bool // it is one cap, which Do may try on its short path
}

// Named implements [quota.Rules], as do the next two.
func (s *ruleSet) Named(name string) *store.Rule {
	if i := slices.IndexFunc(s.rules, func(r *store.Rule) bool { return r.Name == name }); i >= 0 {
		return s.rules[i]
	}
	return nil
}

func (s *ruleSet) Owners() string { return s.owners }
func (s *ruleSet) Globals() bool  { return s.globals }

// isCalled reports whether name is the limit's Name or its Unit.
func isCalled(r *store.Rule, name string) bool { return r.Name == name || r.Unit == name && name != "" }

func (s *ruleSet) has(name string) bool {
	return slices.ContainsFunc(s.rules, func(r *store.Rule) bool { return isCalled(r, name) })
}

func (s *ruleSet) limits() []Limit {
	limits := make([]Limit, len(s.rules))
	for i, limit := range s.defined {
		limits[i] = limit.clone()
	}
	return limits
}

// selection says which of the limits that apply a call is about. Unless it is
// known, a missing attribute is an error.
type selection int

const (
	charged  selection = iota // those with an amount, and those that a report may follow
	spent                     // the same, which must all be metered
	recorded                  // the same, passing over those that are not
	grown                     // those with an amount
	released                  // the caps among those
	enforced                  // all
	known                     // all, passing over those whose attributes are missing
)

// parts appends a part for each of req's counters to into. A shadow that cannot be
// matched fails nothing, and is reported to skipped.
func (s *ruleSet) parts(req *Request, which selection, into []store.Part, skipped func(*store.Rule, error)) ([]store.Part, error) {
	if err := checkID("tenant", req.tenant); err != nil {
		return nil, err
	}
	if which < enforced {
		if err := s.checkAmounts(req); err != nil {
			return nil, err
		}
	}
	for _, r := range s.rules {
		c, amount, err := s.ask(r, req, which)
		switch {
		case err != nil && r.Shadow:
			skipped(r, err)
		case err != nil:
			return nil, err
		case c.Rule != nil:
			into = slices.Grow(into, 1)[:len(into)+1] // In place, since a part is large.
			into[len(into)-1].Counter, into[len(into)-1].Amount = c, amount
		}
	}
	quota.Order(into)
	return into, nil
}

func (s *ruleSet) checkAmounts(req *Request) error {
	for given := req.amounts; given != nil; given = given.earlier {
		if !s.has(given.name) {
			return configErrorf("NFor names %q, which is not one of the limiter's limits", given.name)
		}
		if err := checkAmount(given.value); err != nil && req.amounts.find(given.name) == given {
			return err
		}
	}
	return checkAmount(req.amount)
}

// ask returns what req asks of a rule. The counter has no Rule unless the rule applies and is selected.
func (s *ruleSet) ask(r *store.Rule, req *Request, which selection) (c store.Counter, amount int64, err error) {
	if which >= enforced {
		c, err = s.match(r, req, which == known)
		return c, 0, err
	}
	amount, givenAs := req.amountOf(r)
	lacksAmount := r.Unit != "" && givenAs == ""
	estimate := r.Unit != "" && r.Kind.Metered && which != grown
	switch {
	case which == released && !r.Kind.Counted, !r.Kind.Metered && (which == recorded || which == spent && r.Shadow),
		which == grown && lacksAmount:
		return c, 0, nil
	case amount == 0 && !lacksAmount && !estimate:
		return c, 0, nil
	}

	switch c, err = s.match(r, req, false); {
	case c.Rule == nil:
	case which == spent && !r.Kind.Metered:
		err = configErrorf("Spend cannot charge limit %q, which is a %s limit and needs Do", r.Name, r.Kind.Name)
	case lacksAmount:
		err = configErrorf("limit %q counts %q: give the request that amount with NFor(%[2]q, n)", r.Name, r.Unit)
	}
	return c, amount, err
}

// match returns a rule's counter for req, which has no Rule if the rule does not apply. If req
// lacks an attribute that it takes to tell, that is an error unless lenient is set.
func (s *ruleSet) match(r *store.Rule, req *Request, lenient bool) (none store.Counter, err error) {
	if req.extra != nil && req.extra.resumed != nil {
		if i := slices.IndexFunc(req.extra.resumed, func(c store.Counter) bool { return c.Rule.Keys == r.Keys }); i >= 0 {
			return req.extra.resumed[i].Under(r), nil
		}
		lenient = true
	}
	missing := func(attr string) error {
		if lenient {
			return nil
		}
		return configErrorf("limit %q needs the attribute %q: add it with Request.With, "+
			"or make it optional with a Has condition", r.Name, attr)
	}
	if conditions := s.defined[r.Position].Conditions; len(conditions) > 0 {
		if hold, undecided := allHold(conditions, *req); undecided != nil {
			return none, missing(undecided.attr)
		} else if !hold {
			return none, nil
		}
	}
	values := ""
	for _, variable := range r.Variables {
		value, ok := req.attrs.get(variable)
		if !ok {
			return none, missing(variable)
		}
		if len(value) > MaxIDLength {
			return none, checkLength("value of "+variable, value)
		}
		values += keys.EncodeValue(variable, value)
	}
	return counterFor(r, req.tenant, values), nil
}

func counterFor(r *store.Rule, tenant, values string) store.Counter {
	if r.Global {
		tenant = ""
	}
	return store.Counter{Rule: r, Tenant: tenant, Values: values}
}

// counterNamed returns the counter that key names.
func (s *ruleSet) counterNamed(key Key) (none store.Counter, _ error) {
	r := s.Named(key.Limit)
	if r == nil || key.Namespace != s.namespace {
		return none, invalidErrorf("there is no limit %q in namespace %q", key.Limit, key.Namespace)
	}
	if !r.Global {
		if err := checkID("tenant", key.Tenant); err != nil {
			return none, err
		}
	}
	values, wanted := key.Values(), ""
	for _, variable := range r.Variables {
		wanted += keys.EncodeValue(variable, values[variable])
	}
	c := counterFor(r, key.Tenant, wanted)
	if keyOf(c) != key {
		return none, invalidErrorf("%v does not fit its limit, which has Variables %q and Global %t",
			key, s.defined[r.Position].Variables, r.Global)
	}
	return c, nil
}

// partsAt returns a part for each counter with one of the given stored keys, and that key.
// It passes over those of other limits, or of an earlier meaning of one of these.
func (s *ruleSet) partsAt(stored []string) (parts []store.Part, at []string) {
	for _, key := range stored {
		decoded, ok := keys.DecodeCounter(key)
		if !ok {
			continue
		}
		c, err := s.counterNamed(Key{Namespace: Namespace(decoded.Namespace), Limit: decoded.Limit, Tenant: decoded.Tenant, values: decoded.Values})
		if err == nil && (c.Key() == key || c.Rule.FormerKeys.Key(c.Tenant, c.Values) == key) {
			parts, at = append(parts, store.Part{Counter: c}), append(at, key)
		}
	}
	return parts, at
}
