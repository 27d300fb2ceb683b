package rediscaps

import (
	"encoding/json"
	"net/url"
	"unicode/utf8"
)

type keyJSON struct {
	Namespace Namespace         `json:"namespace"`
	Limit     string            `json:"limit"`
	Tenant    string            `json:"tenant,omitempty"`
	Variables map[string]string `json:"variables,omitempty"`
	Escaped   bool              `json:"escaped,omitempty"`
}

// MarshalJSON writes the key as
//
//	{"namespace": "shop", "limit": "keys", "tenant": "acme", "variables": {"user": "ann"}}
//
// JSON cannot hold text that is not UTF-8. If the key has any, its tenant and
// values are escaped as in a URL's query, and "escaped" is true.
func (k Key) MarshalJSON() ([]byte, error) {
	form := keyJSON{Namespace: k.Namespace, Limit: k.Limit, Tenant: k.Tenant, Variables: k.Values()}
	form.Escaped = !utf8.ValidString(k.Tenant)
	for _, value := range form.Variables {
		form.Escaped = form.Escaped || !utf8.ValidString(value)
	}
	if form.Escaped {
		form.Tenant = escape(form.Tenant)
		for variable, value := range form.Variables {
			form.Variables[variable] = escape(value)
		}
	}
	return json.Marshal(form)
}

// UnmarshalJSON reads what [Key.MarshalJSON] writes.
func (k *Key) UnmarshalJSON(data []byte) error {
	var (
		form      keyJSON
		variables map[string]jsonString
	)
	err := decodeObject(data,
		member{"namespace", &form.Namespace, true},
		member{"limit", &form.Limit, true},
		member{"tenant", &form.Tenant, false},
		member{"variables", &variables, false},
		member{"escaped", &form.Escaped, false},
	)
	plain := func(text string) string {
		if form.Escaped && err == nil {
			text, err = url.QueryUnescape(text)
		}
		return text
	}
	values := make(map[string]string, len(variables))
	for variable, value := range variables {
		values[variable] = plain(string(value))
	}
	key := Key{Namespace: form.Namespace, Limit: form.Limit, Tenant: plain(form.Tenant), values: encodeValues(values)}
	if err == nil {
		*k = key
	}
	return asConfigError("key", err)
}

// MarshalJSON writes the counter as
//
//	{"key": {...}, "max": 60, "used": 12, "reserved": 0, "available": 48, "window": "1m", "resets_in": "41.5s"}
//
// The last two are there for a windowed limit. "max" and "available" may be
// "unlimited".
func (c Counter) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		Key       Key          `json:"key"`
		Max       jsonMax      `json:"max"`
		Used      int64        `json:"used"`
		Reserved  int64        `json:"reserved"`
		Available jsonMax      `json:"available"`
		Window    jsonDuration `json:"window,omitempty"`
		ResetsIn  jsonDuration `json:"resets_in,omitempty"`
	}{c.Key, jsonMax(c.Max), c.Used, c.Reserved, jsonMax(c.Available()), jsonDuration(c.Window), jsonDuration(c.ResetsIn)})
}

// UnmarshalJSON reads what [Counter.MarshalJSON] writes.
func (c *Counter) UnmarshalJSON(data []byte) error {
	var counter Counter
	err := decodeObject(data,
		member{"key", &counter.Key, true},
		member{"max", (*jsonMax)(&counter.Max), true},
		member{"used", &counter.Used, true},
		member{"reserved", &counter.Reserved, false},
		member{"available", new(jsonMax), false}, // It follows from the others.
		member{"window", (*jsonDuration)(&counter.Window), false},
		member{"resets_in", (*jsonDuration)(&counter.ResetsIn), false},
	)
	if err == nil {
		*c = counter
	}
	return asConfigError("counter", err)
}
