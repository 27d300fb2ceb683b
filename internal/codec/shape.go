package codec

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// nameSize is how many characters of a hash stand for a field's name: 30 bits,
// which need only tell apart the fields of one struct.
const nameSize = 5

// Shape is the fields of a type, and of the structs inside it. Pointers, slices
// and maps are looked through, and the names of types play no part.
//
// Its text lists the structs, the outermost first, each ended by ";". A struct is
// its fields, joined by ",". A field is the hash of its name and then, if it holds
// a struct, that struct's number from 1. So a recursive type has a finite text.
// The text has no space, and is empty if the type has no struct.
type Shape struct {
	text    string
	structs structs

	// During a deploy most other entries have the same other shape.
	lastMatch atomic.Pointer[string]
}

// structs gives, for each struct and the hash of a field's name, the number of the
// struct in that field, or 0.
type structs []map[string]int

// ShapeOf returns the shape of t under encoding/json, or else under a codec of
// which nothing is known.
func ShapeOf(t reflect.Type, isJSON bool) *Shape {
	b := shapeBuilder{numbers: make(map[viewedType]int)}
	b.add(viewedType{typ: t, isJSON: isJSON})
	text := strings.Join(b.structs, "")
	return &Shape{text: text, structs: parseStructs(text)}
}

// Text returns the shape as it is stored.
func (s *Shape) Text() string { return s.text }

// Within reports whether the shape with the given text has every field of s.
func (s *Shape) Within(writer string) bool {
	if writer == s.text || s.text == "" {
		return true
	}
	if last := s.lastMatch.Load(); last != nil && *last == writer {
		return true
	}
	if !s.structs.within(parseStructs(writer), 1, 1, make(map[[2]int]bool)) {
		return false
	}
	s.lastMatch.Store(new(strings.Clone(writer))) // It is a slice of a whole entry.
	return true
}

// within compares one of its structs with one of the writer's.
func (s structs) within(writer structs, mine, theirs int, compared map[[2]int]bool) bool {
	pair := [2]int{mine, theirs}
	if mine == 0 || compared[pair] {
		return true
	}
	if theirs < 1 || theirs > len(writer) {
		return false
	}
	compared[pair] = true
	for name, inner := range s[mine-1] {
		if theirInner, has := writer[theirs-1][name]; !has || !s.within(writer, inner, theirInner, compared) {
			return false
		}
	}
	return true
}

// parseStructs leaves out what is damaged, which then counts as lacking.
func parseStructs(text string) (all structs) {
	for list := range strings.SplitSeq(text, ";") {
		fields := make(map[string]int)
		for f := range strings.SplitSeq(list, ",") {
			if len(f) >= nameSize {
				fields[f[:nameSize]], _ = strconv.Atoi(f[nameSize:])
			}
		}
		all = append(all, fields)
	}
	return all
}

// viewedType is a type, and what encodes it.
type viewedType struct {
	typ    reflect.Type
	isJSON bool   // encoding/json does
	pkg    string // or else code in this package, if that is known
}

type shapeBuilder struct {
	structs []string
	numbers map[viewedType]int
}

// add lists the struct that v is or holds, and returns its number, or 0.
func (b *shapeBuilder) add(v viewedType) int {
	if v = v.content(); v.typ == nil {
		return 0
	}
	if number, listed := b.numbers[v]; listed {
		return number
	}
	b.structs = append(b.structs, "")
	number := len(b.structs)
	b.numbers[v] = number

	var texts []string
	for _, f := range v.fields() {
		hash := sha256.Sum256([]byte(f.name))
		text := base64.RawURLEncoding.EncodeToString(hash[:])[:nameSize]
		if inner := b.add(viewedType{typ: f.typ, isJSON: v.isJSON, pkg: v.pkg}); inner != 0 {
			text += strconv.Itoa(inner)
		}
		texts = append(texts, text)
	}
	b.structs[number-1] = strings.Join(texts, ",") + ";"
	return number
}

// content looks through pointers, slices and maps for a type that has fields. If
// there is none, the result's type is nil.
func (v viewedType) content() viewedType {
	// A type can hold itself with no struct between, as in "type Tree []Tree".
	for seen := make(map[reflect.Type]bool); !seen[v.typ]; v.typ = v.typ.Elem() {
		seen[v.typ] = true
		if v.encodesItself() {
			v.isJSON, v.pkg = false, v.typ.PkgPath()
		}
		switch kind := v.typ.Kind(); {
		case v.typ == reflect.TypeFor[time.Time](): // It is common, and its encodings are fixed.
			return viewedType{}
		case kind == reflect.Struct && !v.isJSON:
			v.pkg = cmp.Or(v.pkg, v.typ.PkgPath())
			return v
		case kind == reflect.Struct, kind == reflect.Map && v.typ.Key().Kind() == reflect.Struct:
			return v
		case kind != reflect.Pointer && kind != reflect.Slice && kind != reflect.Array && kind != reflect.Map:
			return viewedType{}
		}
	}
	return viewedType{}
}

func (v viewedType) encodesItself() bool {
	marshalers := allMarshalers
	if v.isJSON {
		marshalers = jsonMarshalers
	}
	return slices.ContainsFunc(marshalers, reflect.PointerTo(v.typ).Implements)
}

func (v viewedType) fields() []field {
	switch {
	case v.typ.Kind() == reflect.Map:
		return []field{{name: "map key", typ: v.typ.Key()}, {name: "map value", typ: v.typ.Elem()}}
	case v.isJSON:
		return jsonFields(v.typ)
	}
	return goFields(v.typ, v.pkg)
}
