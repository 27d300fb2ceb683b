// Package tenants keeps each tenant's plan, exceptions, anchor and credits, and gives them to a limiter.
package tenants

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps"
)

// Record is what is kept of one tenant in one namespace. It is stored as its JSON.
type Record struct {
	Plan    string            `json:"plan,omitempty"`
	Max     map[string]Max    `json:"max,omitempty"` // by limit
	Anchor  time.Time         `json:"anchor,omitzero"`
	Credits map[string]Credit `json:"credits,omitempty"` // by ID
}

// Credit is an amount on top of one budget's Max.
type Credit struct {
	Limit   string    `json:"limit"`
	Amount  int64     `json:"amount"`
	Starts  time.Time `json:"starts"`
	Expires time.Time `json:"expires,omitzero"`
}

// Expired reports whether the credit's time is over.
func (c Credit) Expired(now time.Time) bool { return !c.Expires.IsZero() && !c.Expires.After(now) }

// Max is a limit's Max, written as a number or as "unlimited".
type Max int64

const unlimited = "unlimited"

// ParseMax reads what [Max.String] writes.
func ParseMax(text string) (Max, error) {
	if text == unlimited {
		return Max(rediscaps.Unlimited), nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 || n > rediscaps.MaxAmount {
		return 0, fmt.Errorf("must be a whole number from 0 to %d, or %q", rediscaps.MaxAmount, unlimited)
	}
	return Max(n), nil
}

func (m Max) String() string {
	if int64(m) == rediscaps.Unlimited {
		return unlimited
	}
	return strconv.FormatInt(int64(m), 10)
}

// MarshalJSON implements [json.Marshaler].
func (m Max) MarshalJSON() ([]byte, error) {
	if int64(m) == rediscaps.Unlimited {
		return json.Marshal(unlimited)
	}
	return json.Marshal(int64(m))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (m *Max) UnmarshalJSON(data []byte) (err error) {
	text := string(data)
	if text == strconv.Quote(unlimited) {
		text = unlimited
	}
	*m, err = ParseMax(text)
	return err
}

func decode(stored []byte) (r Record, _ error) {
	if len(stored) == 0 {
		return r, nil
	}
	if err := json.Unmarshal(stored, &r); err != nil {
		return r, errors.Join(errors.New("a tenant's record is damaged"), err)
	}
	// The parser takes an offset that suits the local zone for that zone, and replicas' zones may differ.
	if _, offset := r.Anchor.Zone(); !r.Anchor.IsZero() {
		r.Anchor = r.Anchor.In(time.FixedZone("", offset))
	}
	return r, nil
}

// encode returns nil for a record that says nothing.
func (r Record) encode() ([]byte, error) {
	if r.Plan == "" && len(r.Max) == 0 && r.Anchor.IsZero() && len(r.Credits) == 0 {
		return nil, nil
	}
	return json.Marshal(r)
}

// Feed sets cfg's callbacks to read the records of its namespace.
func (s *Store) Feed(cfg *rediscaps.CountConfig) {
	namespace := cfg.Limits[0].Namespace
	cfg.PlanFunc = func(ctx context.Context, tenant string) (string, error) {
		r, err := s.Get(ctx, namespace, tenant)
		return r.Plan, err
	}
	cfg.MaxFunc = func(ctx context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
		r, err := s.Get(ctx, namespace, key.Tenant)
		if exception, ok := r.Max[key.Limit]; ok {
			return int64(exception), err
		}
		return limit.Max, err
	}
	cfg.AnchorFunc = func(ctx context.Context, key rediscaps.Key) (time.Time, error) {
		r, err := s.Get(ctx, namespace, key.Tenant)
		return r.Anchor, err
	}
	cfg.CreditFunc = func(ctx context.Context, key rediscaps.Key) (credits []rediscaps.Credit, _ error) {
		if len(key.Values()) > 0 { // The limit has got variables since, and each of its counters would have the whole credit.
			return nil, nil
		}
		r, err := s.Get(ctx, namespace, key.Tenant)
		for _, id := range slices.Sorted(maps.Keys(r.Credits)) {
			if c := r.Credits[id]; c.Limit == key.Limit {
				credits = append(credits, rediscaps.Credit{ID: id, Amount: c.Amount, Starts: c.Starts, Expires: c.Expires})
			}
		}
		return credits, err
	}
}
