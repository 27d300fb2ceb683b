package api

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps"
)

// maxWait is well within the time that package serve gives a response.
const maxWait = time.Minute

// call is a request about a tenant's counters.
type call struct {
	*namespace
	tenant     string
	id         *string
	attributes object[text]
	amount     *amount
	amounts    object[amount]
	wait       *duration
	lease      *duration
	at         instant
}

// The fields that routes have besides "namespace", "tenant" and "id".
var (
	chargeFields  = []string{"attributes", "amount", "amounts", "wait", "at"}
	reserveFields = append([]string{"lease"}, chargeFields...)
	endFields     = []string{"amount", "amounts"}
	extendFields  = []string{"lease"}
)

func (s *Service) readCall(r *http.Request, names []string) (_ *call, err error) {
	var (
		c         call
		namespace string
	)
	all := fields{
		"attributes": &c.attributes, "amount": &notNull{&c.amount}, "amounts": &notNull{&c.amounts}, "wait": &c.wait, "lease": &c.lease, "at": &c.at,
	}
	into := fields{"namespace": &namespace, "tenant": &c.tenant, "id": &c.id}
	for _, name := range names {
		into[name] = all[name]
	}
	if err := readBody(r, into); err != nil {
		return nil, err
	}
	if c.namespace, err = s.namespace(namespace); err != nil {
		return nil, err
	}
	for name := range c.amounts {
		if err := c.checkUnit(name); err != nil {
			return nil, err
		}
	}
	if c.wait != nil && time.Duration(*c.wait) > maxWait {
		return nil, invalidf(`the field "wait" must be at most "%.0fs"`, maxWait.Seconds())
	}
	return &c, checkID("tenant", c.tenant)
}

func (c *call) request() rediscaps.Request {
	req := rediscaps.For(c.tenant)
	for _, name := range c.namespace.attributes { // No limit reads the others, however many there are.
		if value, ok := c.attributes[name]; ok {
			req = req.With(name, string(value))
		}
	}
	for name, n := range c.amounts {
		req = req.NFor(name, int64(n))
	}
	if c.amount != nil {
		req = req.N(int64(*c.amount))
	}
	if c.id != nil {
		req = req.ID(*c.id)
	}
	if c.wait != nil {
		req = req.Wait(time.Duration(*c.wait))
	}
	if c.lease != nil {
		req = req.Lease(time.Duration(*c.lease))
	}
	if !c.at.IsZero() {
		req = req.At(c.at.Time)
	}
	return req
}

// explain makes a 400 of an ErrConfig, since here the caller's program is the client. It names
// the cause in the words of this API. charges says which limits the failed call was to charge.
func (c *call) explain(err error, charges func(rediscaps.Limit) bool) error {
	if !errors.Is(err, rediscaps.ErrConfig) || errors.Is(err, rediscaps.ErrUnavailable) {
		return err
	}
	req := c.request()
	for _, l := range c.limits {
		applies, undecided := l.Applies(req)
		missing := slices.IndexFunc(l.Variables, func(name string) bool { _, ok := c.attributes[name]; return !ok })
		_, byName := c.amounts[l.Name]
		_, byUnit := c.amounts[l.Unit]
		switch {
		case l.Shadow || !charges(l):
		case undecided != nil:
			return invalidf("the %s", causeOf(undecided))
		case !applies:
		case missing >= 0:
			return invalidf("the limit %q needs the attribute %q", l.Name, l.Variables[missing])
		case l.Unit != "" && !byName && !byUnit:
			return invalidf(`the limit %q counts %q, so it needs "amounts": {%[2]q: n}`, l.Name, l.Unit)
		}
	}
	return invalidf("%s", inAPIWords.Replace(causeOf(err)))
}

var inAPIWords = strings.NewReplacer(
	"Spend cannot", "a spend cannot", "needs Do", "needs /v1/reserve", "At is for Record", `"at" is for /v1/record`,
	"Release is", "a release is", "this limiter has no Counter", "the server has no --callback")

func causeOf(err error) string {
	return strings.TrimPrefix(err.Error(), rediscaps.ErrConfig.Error()+": ")
}

func anyLimit(rediscaps.Limit) bool    { return true }
func isMetered(l rediscaps.Limit) bool { return l.Window != 0 || l.Period != "" }

// describe sets the RateLimit headers of a grant.
func (c *call) describe(header http.Header, counters []rediscaps.Counter) {
	setRateLimitHeaders(header, slices.DeleteFunc(slices.Clone(counters), func(counter rediscaps.Counter) bool {
		return slices.ContainsFunc(c.limits, func(l rediscaps.Limit) bool { return l.Shadow && l.Name == counter.Key.Limit })
	})...)
}

type decision struct {
	ID       string              `json:"id,omitempty"`
	Counters []rediscaps.Counter `json:"counters"`
}

func writeDecision(w http.ResponseWriter, id string, counters []rediscaps.Counter) error {
	return writeOK(w, decision{ID: id, Counters: append([]rediscaps.Counter{}, counters...)})
}

// mayWait runs a gate. A stop of the server cuts its wait short, and the client is sent to another replica.
func (s *Service) mayWait(ctx context.Context, c *call, gate func(context.Context) error) error {
	if c.wait == nil || *c.wait == 0 {
		return gate(ctx)
	}
	waiting, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.stopping, cancel)()
	err := gate(waiting)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return problemf(http.StatusServiceUnavailable, "The server is stopping, so try again.")
	}
	return err
}

// charge is a spend, for any protocol.
func (s *Service) charge(ctx context.Context, c *call) (counters []rediscaps.Counter, err error) {
	err = s.mayWait(ctx, c, func(ctx context.Context) error {
		counters, err = c.limiter.SpendCounters(ctx, c.request())
		return err
	})
	return counters, c.explain(err, isMetered)
}

func (s *Service) spend(w http.ResponseWriter, r *http.Request, c *call) error {
	counters, err := s.charge(r.Context(), c)
	if err != nil {
		return err
	}
	c.describe(w.Header(), counters)
	return writeDecision(w, "", counters)
}

func (s *Service) reserve(w http.ResponseWriter, r *http.Request, c *call) error {
	if c.id == nil {
		c.id = new(rand.Text())
	}
	var held *rediscaps.Reservation
	err := s.mayWait(r.Context(), c, func(ctx context.Context) (err error) {
		held, err = c.limiter.Reserve(ctx, c.request())
		return err
	})
	if err != nil {
		return c.explain(err, anyLimit)
	}
	counters := held.Counters()
	if len(counters) == 0 {
		// In an outage, fail_open grants it with no record. Nobody could commit that, so its usage would be lost.
		if err := s.unlimited.add(r.Context(), c); err != nil {
			_ = held.Cancel(r.Context()) // It has used nothing.
			return err
		}
	}
	c.describe(w.Header(), counters)
	return writeDecision(w, *c.id, counters)
}

func (s *Service) record(w http.ResponseWriter, r *http.Request, c *call) error {
	return c.answer(w, r, c.explain(c.limiter.Record(r.Context(), c.request()), isMetered))
}

func (s *Service) release(w http.ResponseWriter, r *http.Request, c *call) error {
	return c.answer(w, r, c.explain(c.limiter.Release(r.Context(), c.request()), IsCap))
}

func (s *Service) refund(w http.ResponseWriter, r *http.Request, c *call) error {
	if err := c.needID(); err != nil {
		return err
	}
	if c.amount != nil || len(c.amounts) > 0 {
		return invalidf(`a refund gives back all that the id was charged, so it takes no "amount" or "amounts"`)
	}
	return c.answer(w, r, c.explainID(c.limiter.Refund(r.Context(), c.request())))
}

// answer follows a change with the counters as they are now. The change stands
// even if they cannot be read, and an error would have the client make it again.
func (c *call) answer(w http.ResponseWriter, r *http.Request, err error) error {
	if err != nil {
		return err
	}
	counters, _ := c.limiter.Counters(r.Context(), c.request())
	return writeDecision(w, "", counters)
}

func (s *Service) counters(w http.ResponseWriter, r *http.Request, c *call) error {
	counters, err := c.limiter.Counters(r.Context(), c.request())
	if err != nil {
		return err
	}
	return writeDecision(w, "", counters)
}
