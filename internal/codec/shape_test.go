package codec_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/codec"
)

type (
	city    struct{ Name string }
	address struct{ Name, Zip string }

	inside[T any] struct{ Inner T }

	// A tree that leads back to itself in every way.
	tree[T any] struct {
		Leaf     T
		Parent   *tree[T]
		Children []tree[T]
		ByName   map[string]*tree[T]
	}

	// sealed has no exported field, and writes its own JSON.
	sealed[T any] struct{ inner T }

	// textKey can be a map's key in JSON.
	textKey[T any] struct{ inner T }

	nested []nested
)

func (s sealed[T]) MarshalJSON() ([]byte, error)     { return json.Marshal(s.inner) }
func (s *sealed[T]) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &s.inner) }
func (k textKey[T]) MarshalText() ([]byte, error)    { return json.Marshal(k.inner) }

// change is a type before and after a deploy.
type change struct{ before, after reflect.Type }

func from[Before, After any]() change {
	return change{reflect.TypeFor[Before](), reflect.TypeFor[After]()}
}

// reads reports whether a reader takes what a writer stored.
func reads(t *testing.T, reader, writer reflect.Type, isJSON bool) bool {
	shape, stored := codec.ShapeOf(reader, isJSON), codec.ShapeOf(writer, isJSON).Text()
	assert.NotContains(t, stored, " ")
	verdict := shape.Within(stored)
	assert.Equal(t, verdict, shape.Within(stored), "the second time")
	return verdict
}

func TestAnAddedFieldIsLackingOnlyForTheReaderThatHasIt(t *testing.T) {
	t.Parallel()
	type (
		base     struct{ Name string }
		extended struct{ Name, Zip string }
	)
	for name, c := range map[string]change{
		"at the top":          from[city, address](),
		"to an empty struct":  from[struct{}, city](),
		"behind a pointer":    from[*city, *address](),
		"in a nested struct":  from[inside[inside[city]], inside[inside[address]]](),
		"in a slice":          from[[]city, []address](),
		"in an array":         from[inside[[2]*city], inside[[2]*address]](),
		"in a map's values":   from[map[string][]city, map[string][]address](),
		"in a map's keys":     from[map[textKey[city]]int, map[textKey[address]]int](),
		"in a recursive type": from[tree[city], tree[address]](),
		"inside a marshaler":  from[inside[sealed[city]], inside[sealed[address]]](),
		"in one use of a type": from[struct{ Home, Work city }, struct {
			Home city
			Work address
		}](),
		"of a type that is used": from[struct{ Z inside[city] }, struct {
			A city
			Z inside[city]
		}](),
		"by embedding": from[struct{ Age int }, struct {
			Age int
			*extended
		}](),
		"that is a time": from[base, struct {
			Name string
			At   time.Time
		}](),
		"that JSON may omit": from[base, struct {
			Name string
			Zip  string `json:",omitempty"`
		}](),
	} {
		for _, isJSON := range []bool{true, false} {
			assert.False(t, reads(t, c.after, c.before, isJSON), name)
			assert.True(t, reads(t, c.before, c.after, isJSON), name)
			assert.True(t, reads(t, c.after, c.after, isJSON), name)
		}
	}
}

func TestAFieldThatJSONDidNotWriteIsLacking(t *testing.T) {
	t.Parallel()
	type (
		tagged struct {
			Name string `json:"name"`
		}
		other struct{ Name string }
	)
	for name, c := range map[string]change{
		"a new tag": from[city, tagged](),
		"a renamed tag": from[tagged, struct {
			Name string `json:"title"`
		}](),
		"it was skipped": from[struct {
			Name string `json:"-"`
		}, city](),
		"it was unexported": from[struct{ name string }, struct {
			Name string `json:"name"`
		}](),
		"it was ambiguous": from[struct {
			city
			other
		}, city](),
		"in an embedded struct": from[struct{ city }, struct{ *address }](),
		"it was nested": from[struct {
			city `json:"city"`
		}, struct{ city }](),
		"it was hidden": from[struct {
			inside[address]
			Inner city
		}, inside[address]](),
		"it was any value": from[inside[any], inside[city]](),
		"deep in a recursion": from[struct {
			Leaf     city
			Parent   *inside[city]
			Children []tree[city]
			ByName   map[string]tree[city]
		}, tree[city]](),
	} {
		assert.False(t, reads(t, c.after, c.before, true), name)
	}
}

func TestAChangeThatJSONDoesNotSeeCostsNoLoad(t *testing.T) {
	t.Parallel()
	type renamed struct {
		Title string `json:"Name,omitempty" db:"title"`
	}
	for name, c := range map[string]change{
		"a renamed field": from[city, renamed](),
		"another order":   from[address, struct{ Zip, Name string }](),
		"now a pointer":   from[inside[city], *inside[*city]](),
		"now embedded": from[address, struct {
			city
			Zip string
		}](),
		"a tag wins": from[city, struct {
			city
			renamed
		}](),
		"an unexported field": from[city, struct{ Name, note string }](),
		"a skipped field": from[city, struct {
			Name string
			Zip  string `json:"-"`
		}](),
		"a time as text": from[inside[time.Time], inside[string]](),
	} {
		assert.True(t, reads(t, c.after, c.before, true), name)
		assert.True(t, reads(t, c.before, c.after, true), name)
	}
}

func TestAnotherCodecMayUseAnyTagAndUnexportedFields(t *testing.T) {
	t.Parallel()
	type (
		short struct{ name string }      //nolint:unused // only reflection reads it
		long  struct{ name, zip string } //nolint:unused // only reflection reads it
	)
	for name, c := range map[string]change{
		"a renamed tag": from[struct {
			Name string `msgpack:"n"`
		}, struct {
			Name string `msgpack:"name"`
		}](),
		"JSON skips it": from[city, struct {
			Name string
			Zip  string `json:"-"`
		}](),
		"an unexported field": from[short, long](),
	} {
		assert.False(t, reads(t, c.after, c.before, false), name)
	}
}

func TestATypeWithoutStructsHasNoShape(t *testing.T) {
	t.Parallel()
	for _, value := range []any{"", []byte{}, map[string]any{}, time.Time{}, nested{}, json.RawMessage{}} {
		assert.Empty(t, codec.ShapeOf(reflect.TypeOf(value), true).Text(), "%T", value)
	}
}

// Entries outlive releases, so the text must stay as it is.
func TestTheTextOfAShapeListsEachStructOnce(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "uDOCq2,X3lT91,NYOjW1,hVnwk1;3NHVI,e8iOu;", codec.ShapeOf(reflect.TypeFor[tree[address]](), true).Text())
}

func TestADamagedShapeLacksFields(t *testing.T) {
	t.Parallel()
	shape := codec.ShapeOf(reflect.TypeFor[inside[city]](), true)
	for _, text := range []string{
		";", "\xff,,;", shape.Text()[:6], strings.Replace(shape.Text(), "2;", "99;", 1), strings.Replace(shape.Text(), "2;", "-1;", 1),
	} {
		assert.False(t, shape.Within(text), text)
	}
}
