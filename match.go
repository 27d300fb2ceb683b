package rediscaps

import (
	"slices"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/quota"
)

// ruleSet is a limiter's limits at one moment, and finds the counters that a
// request or a key concerns. It is immutable.
type ruleSet struct {
	namespace Namespace
	rules     []*rule // in the order given
}

func (s *ruleSet) named(name string) *rule {
	if i := slices.IndexFunc(s.rules, func(r *rule) bool { return r.Name == name }); i >= 0 {
		return s.rules[i]
	}
	return nil
}

// isCalled reports whether name is the limit's Name or its Unit.
func (r *rule) isCalled(name string) bool { return r.Name == name || r.Unit == name && name != "" }

func (s *ruleSet) has(name string) bool {
	return slices.ContainsFunc(s.rules, func(r *rule) bool { return r.isCalled(name) })
}

func (s *ruleSet) limits() []Limit {
	limits := make([]Limit, len(s.rules))
	for i, r := range s.rules {
		limits[i] = r.clone()
	}
	return limits
}

// selection says which of the limits that apply a call is about. Unless it is
// known, a missing attribute is an error.
type selection int

const (
	charged  selection = iota // those with an amount, and those that a report may follow
	spent                     // the same, which must all be metered
	grown                     // those with an amount
	released                  // the caps among those
	enforced                  // all
	known                     // all, passing over those whose attributes are missing
)

// targets appends req's counters to into, in the order of the limits. A shadow
// that cannot be matched fails nothing, and is reported to skipped.
func (s *ruleSet) targets(req *Request, which selection, into []quota.Target, skipped func(*rule, error)) ([]quota.Target, error) {
	if err := checkID("tenant", req.tenant); err != nil {
		return nil, err
	}
	if which < enforced {
		if err := s.checkAmounts(req); err != nil {
			return nil, err
		}
	}
	for _, r := range s.rules {
		t, applies, err := r.targetFor(req, which)
		switch {
		case err != nil && r.Shadow:
			skipped(r, err)
		case err != nil:
			return nil, err
		case applies:
			into = append(into, t)
		}
	}
	return into, nil
}

func (s *ruleSet) checkAmounts(req *Request) error {
	if req.amounts.empty() {
		return checkAmount(req.amount)
	}
	err := req.amounts.check(func(name string, amount int64) error {
		if !s.has(name) {
			return configErrorf("NFor names %q, which is not one of the limiter's limits", name)
		}
		return checkAmount(amount)
	})
	if err != nil {
		return err
	}
	return checkAmount(req.amount)
}

// targetFor returns the rule's counter for req, if the rule applies and is selected.
func (r *rule) targetFor(req *Request, which selection) (t quota.Target, applies bool, err error) {
	if which >= enforced {
		return r.match(req, which == known)
	}
	kind := r.quota.Kind
	amount, givenAs := req.amountOf(&r.quota)
	lacksAmount := r.Unit != "" && givenAs == ""
	estimate := r.Unit != "" && kind.Metered && which != grown
	switch {
	case which == released && !kind.Counted, which == spent && !kind.Metered && r.Shadow, which == grown && lacksAmount:
		return t, false, nil
	case amount == 0 && !lacksAmount && !estimate:
		return t, false, nil
	}

	t, applies, err = r.match(req, false)
	switch t.Amount = amount; {
	case !applies:
	case which == spent && !kind.Metered:
		err = configErrorf("Spend cannot charge limit %q, which is a %s limit and needs Do", r.Name, kind.Name)
	case lacksAmount:
		err = configErrorf("limit %q counts %q: give the request that amount with NFor(%[2]q, n)", r.Name, r.Unit)
	}
	return t, applies, err
}

// match returns the rule's counter for req, if the rule applies. If req lacks an
// attribute that it takes to tell, that is an error unless lenient is set.
func (r *rule) match(req *Request, lenient bool) (t quota.Target, applies bool, err error) {
	missing := func(attr string) error {
		if lenient {
			return nil
		}
		return configErrorf("limit %q needs the attribute %q: add it with Request.With, "+
			"or make it optional with a Has condition", r.Name, attr)
	}
	if len(r.Conditions) > 0 {
		if hold, undecided := allHold(r.Conditions, *req); undecided != nil {
			return t, false, missing(undecided.attr)
		} else if !hold {
			return t, false, nil
		}
	}
	values := ""
	for _, variable := range r.variables {
		value, ok := req.attrs.get(variable)
		if !ok {
			return t, false, missing(variable)
		}
		if len(value) > MaxIDLength {
			return t, false, checkLength("value of "+variable, value)
		}
		values += keys.EncodeValue(variable, value)
	}
	return r.target(req.tenant, values), true, nil
}

func (r *rule) target(tenant, values string) quota.Target {
	if r.Global {
		tenant = ""
	}
	return quota.Target{Rule: &r.quota, Key: r.space.Key(tenant, values), Tenant: tenant, Values: values}
}

// targetOf returns the counter that key names.
func (s *ruleSet) targetOf(key Key) (quota.Target, error) {
	r := s.named(key.Limit)
	if r == nil || key.Namespace != s.namespace {
		return quota.Target{}, invalidErrorf("there is no limit %q in namespace %q", key.Limit, key.Namespace)
	}
	if !r.Global {
		if err := checkID("tenant", key.Tenant); err != nil {
			return quota.Target{}, err
		}
	}
	values, wanted := key.Values(), ""
	for _, variable := range r.variables {
		wanted += keys.EncodeValue(variable, values[variable])
	}
	t := r.target(key.Tenant, wanted)
	if keyOf(&t) != key {
		return quota.Target{}, invalidErrorf("%v does not fit its limit, which has Variables %q and Global %t",
			key, r.Variables, r.Global)
	}
	return t, nil
}

// targetsAt returns the counters with the given stored keys. It passes over those
// of other limits, or of an earlier meaning of one of these.
func (s *ruleSet) targetsAt(stored []string) (targets []quota.Target, at []string) {
	for _, key := range stored {
		c, ok := keys.DecodeCounter(key)
		if !ok {
			continue
		}
		t, err := s.targetOf(Key{Namespace: Namespace(c.Namespace), Limit: c.Limit, Tenant: c.Tenant, values: c.Values})
		if err == nil && (t.Key == key || t.Rule.FormerKey != nil && t.Rule.FormerKey(&t) == key) {
			targets, at = append(targets, t), append(at, key)
		}
	}
	return targets, at
}
