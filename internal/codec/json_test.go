package codec_test

import (
	"encoding/json"
	"math"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/codec"
)

// label is written as its bytes, by a pointer method.
type label struct{ text string }

func (l *label) MarshalText() ([]byte, error) { return []byte(l.text), nil }

// rawText puts its bytes in JSON with no check.
type rawText string

func (r rawText) MarshalJSON() ([]byte, error) { return []byte(`"` + r + `"`), nil }

func check[T any](t *testing.T, value T) error {
	data, err := json.Marshal(&value)
	require.NoError(t, err)
	return codec.CheckJSON(&value, data)
}

const (
	latin1 = "Ren\xe9"
	odd    = int64(1<<53 + 1)

	// As a float64 this is 2^60, and yet it prints the same.
	printsTheSame = int64(1152921504606847000)
)

func TestTextThatIsNotUTF8IsFoundAnywhere(t *testing.T) {
	t.Parallel()
	for name, err := range map[string]error{
		"a string":           check(t, latin1),
		"a nested field":     check(t, inside[[]*city]{[]*city{nil, {latin1}}}),
		"an embedded field":  check(t, struct{ *city }{&city{latin1}}),
		"an array":           check(t, [1]string{latin1}),
		"a map's key":        check(t, map[string]int{latin1: 1}),
		"a map's value":      check(t, map[int]string{1: latin1}),
		"an interface":       check[any](t, []any{map[string]any{"name": latin1}}),
		"a key in interface": check[any](t, map[string]any{latin1: nil}),
		"a quoted string": check(t, struct {
			Name string `json:",string"`
		}{latin1}),
		"a text marshaler": check(t, inside[label]{label{latin1}}),
		"a marshaled key":  check(t, map[*label]int{{latin1}: 1}),
		"a JSON marshaler": check(t, sealed[city]{city{latin1}}),
		"a careless one":   check(t, rawText(latin1)),
		"raw JSON in any":  check[any](t, json.RawMessage(`"`+latin1+`"`)),
	} {
		assert.ErrorContains(t, err, "not UTF-8", name)
	}
	assert.ErrorContains(t, check(t, inside[city]{city{latin1}}), "field Inner: field Name: ")
}

func TestAnIntegerThatAnInterfaceWouldRoundIsFoundAnywhere(t *testing.T) {
	t.Parallel()
	for name, err := range map[string]error{
		"alone":              check[any](t, odd),
		"negative":           check[any](t, -odd),
		"unsigned":           check[any](t, uint64(math.MaxUint64)),
		"printing the same":  check[any](t, printsTheSame),
		"in a map":           check(t, map[string]any{"id": odd}),
		"behind a pointer":   check(t, inside[any]{new(printsTheSame)}),
		"in a typed slice":   check[any](t, []int64{1, printsTheSame}),
		"in a struct":        check[any](t, inside[int64]{printsTheSame}),
		"a json.Number":      check[any](t, json.Number("1152921504606847000")),
		"a big.Int":          check[any](t, new(big.Int).Lsh(big.NewInt(1), 100)),
		"in raw JSON":        check[any](t, json.RawMessage(`{"id":1152921504606847000}`)),
		"inside a marshaler": check(t, sealed[map[string]any]{map[string]any{"id": odd}}),
	} {
		assert.ErrorContains(t, err, "past 2^53", name)
	}
}

func TestWhatJSONKeepsIsAccepted(t *testing.T) {
	t.Parallel()
	type cyclic struct {
		ID     int64
		Parent *cyclic `json:"-"`
		Note   string  `json:"-"`
		note   string
		*city
	}
	loop := &cyclic{ID: odd, Note: latin1, note: latin1}
	loop.Parent = loop
	for name, err := range map[string]error{
		"the replacement character": check(t, map[string]any{"\ufffd": "\ufffd"}),
		"its escape as text":        check(t, `\ufffd`),
		"its escape in raw JSON":    check(t, json.RawMessage(`"\ufffd"`)),
		"raw bytes":                 check(t, json.RawMessage(`"`+latin1+`"`)),
		"bytes":                     check(t, map[int64][]byte{odd: []byte(latin1)}),
		"typed integers":            check(t, []int64{odd, math.MinInt64}),
		"a typed big.Int":           check(t, big.NewInt(odd)),
		"a typed json.Number":       check(t, json.Number("9007199254740993")),
		"in a typed marshaler":      check(t, sealed[int64]{odd}),
		"2^53":                      check(t, []any{1 << 53, -1 << 53, json.Number("9007199254740992")}),
		"floats":                    check(t, []any{1e18, float32(1e20), math.Pi, math.MaxFloat64, time.Now()}),
		"digits as text":            check[any](t, "9007199254740993"),
		"an integer as a key":       check[any](t, map[int64]int{odd: 1}),
		"a quoted integer": check[any](t, struct {
			ID int64 `json:",string"`
		}{odd}),
		"fields that JSON skips": check(t, loop),
	} {
		assert.NoError(t, err, name)
	}
}
