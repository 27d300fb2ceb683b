package strictjson

import (
	"bytes"
	"encoding/json"
	"fmt"
)

// Amounts is an object that gives an Amount to each of some names of the user's own.
type Amounts map[string]Amount

// AmountsOf returns nil for no numbers.
func AmountsOf(numbers map[string]int64) Amounts { return convert[Amount](numbers) }

// Numbers returns nil for no amounts.
func (a Amounts) Numbers() map[string]int64 { return convert[int64](a) }

func convert[To, From ~int64](from map[string]From) map[string]To {
	if len(from) == 0 {
		return nil
	}
	to := make(map[string]To, len(from))
	for name, n := range from {
		to[name] = To(n)
	}
	return to
}

// UnmarshalJSON refuses a name that is repeated or is no [Name], and an amount that is null.
func (a *Amounts) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return fmt.Errorf(`found %s, expected an object such as {"pro": 100}`, excerpt(data))
	}
	amounts := make(Amounts)
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return err
		}
		name := fmt.Sprint(token)
		if err := Name(name).check(); err != nil {
			return err
		}
		if _, repeated := amounts[name]; repeated {
			return fmt.Errorf("%q is given twice", excerpt([]byte(name)))
		}
		var amount Amount
		if err := decoder.Decode(&amount); err != nil {
			return fmt.Errorf("%q: %w", excerpt([]byte(name)), err)
		}
		amounts[name] = amount
	}
	*a = amounts
	return nil
}
