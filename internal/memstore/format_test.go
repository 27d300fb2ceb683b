package memstore

import (
	"reflect"
	"slices"
	"strconv"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// notInJournal has the fields that format.go leaves out, each with the reason.
var notInJournal = map[string]string{
	"counter.kind":         "it is filled for each kind in turn",
	"counter.reservations": "they are a list of their own",
	"reservation.shard":    "restore links it",
	"reservation.counter":  "restore links it",
	"reservation.prev":     "restore links it",
	"reservation.next":     "restore links it",
	"budget.peakBefore":    "each step sets it first",
	"CreditLog.Used":       "each Lock sets it",
	"tokenBucket.current":  "each step sets it first",
	"StoredRecord.Now":     "each read sets it",
	"Ticket.Seat":          "only Redis has groups of reservations",
	"Ticket.Alone":         "only Redis has groups of reservations",
	"Ticket.Renewed":       "package quota sets it",
	"Ticket.Kept":          "no durable reservation is kept by its source",
}

// filler gives every field a value of its own.
type filler struct {
	t    *testing.T
	last int64
}

func (f *filler) fill(v reflect.Value) {
	v = reflect.NewAt(v.Type(), unsafe.Pointer(v.UnsafeAddr())).Elem()
	switch f.last++; {
	case v.CanInt():
		v.SetInt(f.last)
	case v.CanUint():
		v.SetUint(uint64(f.last))
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString(strconv.FormatInt(f.last, 10))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		f.fill(v.Elem())
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		f.fill(v.Index(0))
		f.fill(v.Index(1))
	case v.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range 2 {
			key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
			f.fill(key)
			f.fill(value)
			v.SetMapIndex(key, value)
		}
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			if notInJournal[v.Type().Name()+"."+v.Type().Field(i).Name] == "" {
				f.fill(v.Field(i))
			}
		}
	default:
		f.t.Fatalf("the test cannot fill a %v", v.Type())
	}
}

const addIt = "add the field to format.go, or to notInJournal"

func TestEveryFieldIsInTheJournalOrListedAsNotNeedingIt(t *testing.T) {
	f := &filler{t: t}
	for of, create := range newKind {
		want, got := counter{kind: create()}, counter{}
		var wantHeld, gotHeld []reservation
		f.fill(reflect.ValueOf(&want).Elem())
		f.fill(reflect.ValueOf(&wantHeld).Elem())
		if k := reflect.ValueOf(want.kind); k.Kind() == reflect.Pointer {
			f.fill(k.Elem())
		} else {
			assert.Zero(t, k.Type().Size(), "a kind with fields must be a pointer")
		}
		image := encode(func(c *coder) { c.counter(&want, &wantHeld) })
		require.NoError(t, decode(image, func(c *coder) { c.counter(&got, &gotHeld) }))
		assert.Equal(t, want, got, "%s: %s", of.Name, addIt)
		assert.Equal(t, wantHeld, gotHeld, addIt)
	}

	var want, got []record
	f.fill(reflect.ValueOf(&want).Elem())
	require.NoError(t, decode(encode(func(c *coder) { c.records(&want) }), func(c *coder) { c.records(&got) }))
	assert.Equal(t, want, got, addIt)
}

func TestAShardHoldsNothingThatTheJournalDoesNotKnowOf(t *testing.T) {
	written := []string{"counters", "records", "lastID"}
	derived := []string{"_", "mu", "cleaning", "largest", "stored", "spare"}
	for field := range reflect.TypeFor[shard]().Fields() {
		assert.Contains(t, slices.Concat(written, derived), field.Name)
	}
}

func TestAFieldThatAnEarlierVersionLackedIsZero(t *testing.T) {
	var got progress
	earlier := encode(func(c *coder) { number(c, new(int64(7))) })
	require.NoError(t, decode(earlier, func(c *coder) { c.progress(&got) }))
	assert.Equal(t, progress{used: 7}, got)
}

func TestAnUnknownFieldOrKindIsALaterVersion(t *testing.T) {
	later := encode(func(c *coder) {
		c.progress(new(progress))
		number(c, new(1))
	})
	require.ErrorIs(t, decode(later, func(c *coder) { c.progress(new(progress)) }), errLater)

	later = encode(func(c *coder) { text(c, new("leaky")) })
	require.ErrorIs(t, decode(later, func(c *coder) { c.counter(new(counter), new([]reservation)) }), errLater)
}

func TestAValueThatIsCutShortIsDamaged(t *testing.T) {
	image := encode(func(c *coder) { c.counter(&counter{kind: new(budget), bound: 1 << 40}, &[]reservation{{id: 1}}) })
	for end := range image {
		require.ErrorIs(t, decode(image[:end], func(c *coder) { c.counter(new(counter), new([]reservation)) }), errDamaged, end)
	}
}
