package rediscaps

import (
	"slices"
	"time"
)

// rule is a Limit made ready for one limiter. It is immutable.
type rule struct {
	Limit
	space     keyspace
	variables []string // in the order of the keys
	counted   bool     // it caps what exists, so it needs a CounterFunc
	dynamic   bool     // a MaxFunc decides its limit
	encoded   string   // as the scripts take it

	// added is when SetLimits brought the limit in, if it did.
	added        time.Time
	refreshEvery time.Duration

	// waived is the rule that stands in for a shadow that could not be counted.
	waived *rule
}

// certain reports whether the rule can decide with no callback's result.
func (r *rule) certain() bool { return !r.dynamic && (!r.counted || r.Max == Unlimited) }

// target is one counter that a request concerns. It is immutable.
type target struct {
	rule     *rule
	key      Key
	redisKey string
	amount   int64
}

func (r *rule) target(tenant, values string) target {
	if r.Global {
		tenant = ""
	}
	return target{
		rule:     r,
		key:      Key{Namespace: r.Namespace, Limit: r.Name, Tenant: tenant, values: values},
		redisKey: r.space.key(tenant, values),
	}
}

// event starts an event about the counter.
func (t *target) event(op Op) Event {
	return Event{Op: op, Counter: Counter{Key: t.key, Window: t.rule.Window}, Shadow: t.rule.Shadow, Amount: t.amount}
}

// match returns the rule's counter for req, if the rule applies. missing is the
// attribute that req would need for anyone to tell.
func (r *rule) match(req Request) (t target, applies bool, missing string, err error) {
	applies, undecided := allHold(r.Conditions, req)
	if undecided != nil {
		return target{}, false, undecided.attr, nil
	}
	if !applies {
		return target{}, false, "", nil
	}
	values := ""
	for _, variable := range r.variables {
		value, ok := req.Attr(variable)
		if !ok {
			return target{}, false, variable, nil
		}
		if len(value) > MaxIDLength {
			return target{}, false, "", checkLength("value of "+variable, value)
		}
		values += encodeValue(variable, value)
	}
	return r.target(req.tenant, values), true, "", nil
}

// ruleSet is a limiter's limits at one moment. It is immutable.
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

func (s *ruleSet) limits() []Limit {
	limits := make([]Limit, len(s.rules))
	for i, r := range s.rules {
		limits[i] = r.clone()
	}
	return limits
}

// targetOf returns the counter that key names under these rules.
func (s *ruleSet) targetOf(key Key) (target, error) {
	r := s.named(key.Limit)
	if r == nil || key.Namespace != s.namespace {
		return target{}, invalidErrorf("there is no limit %q in namespace %q", key.Limit, key.Namespace)
	}
	if !r.Global {
		if err := checkID("tenant", key.Tenant); err != nil {
			return target{}, err
		}
	}
	values, wanted := key.Values(), ""
	for _, variable := range r.variables {
		wanted += encodeValue(variable, values[variable])
	}
	t := r.target(key.Tenant, wanted)
	if t.key != key {
		return target{}, invalidErrorf("%v does not fit its limit, which has Variables %q and Global %t",
			key, r.Variables, r.Global)
	}
	return t, nil
}

// selection says which of the limits that apply a call is about.
type selection int

const (
	charged  selection = iota // those with an amount; a missing attribute is an error
	released                  // the caps among those
	enforced                  // all; a missing attribute is an error
	known                     // all, passing over those whose attributes are missing
)

// targets returns req's counters in the order of the limits. A shadow that
// cannot be matched fails nothing, and is reported to skipped.
func (s *ruleSet) targets(req Request, which selection, skipped func(*rule, error)) ([]target, error) {
	if err := checkID("tenant", req.tenant); err != nil {
		return nil, err
	}
	byAmount := which == charged || which == released
	if byAmount {
		if err := s.checkAmounts(req); err != nil {
			return nil, err
		}
	}
	var targets []target
	for _, r := range s.rules {
		var amount int64
		if byAmount {
			if amount = req.AmountFor(r.Name); amount == 0 || which == released && !r.counted {
				continue
			}
		}
		t, applies, missing, err := r.match(req)
		if missing != "" && which != known {
			err = configErrorf("limit %q needs the attribute %q: add it with Request.With, "+
				"or make it optional with a Has condition", r.Name, missing)
		}
		switch {
		case err != nil && r.Shadow:
			skipped(r, err)
		case err != nil:
			return nil, err
		case applies:
			t.amount = amount
			targets = append(targets, t)
		}
	}
	return targets, nil
}

func (s *ruleSet) checkAmounts(req Request) error {
	err := req.amounts.check(func(limit string, amount int64) error {
		if s.named(limit) == nil {
			return configErrorf("NFor names %q, which is not one of the limiter's limits", limit)
		}
		return checkAmount(amount)
	})
	if err != nil {
		return err
	}
	return checkAmount(req.amount)
}

// bySlot splits items into those on the tenant's counters and those on global
// ones. Each kind has its own hash tag, so one script cannot take both.
func bySlot[T any](items []T, isGlobal func(*T) bool) (own, global []T) {
	for i := range items {
		if isGlobal(&items[i]) {
			global = append(global, items[i])
		}
	}
	if len(global) == 0 {
		return items, nil
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return isGlobal(&item) }), global
}

func (t *target) global() bool { return t.rule.Global }
