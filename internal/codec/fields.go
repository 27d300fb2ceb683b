// Package codec finds out what a value would lose on its way through the cache.
//
// A [Shape] lists the fields of a type. It is stored with each entry, so that a
// reader can tell whether the writer lacked one of its fields. [CheckJSON] finds
// the values that encoding/json changes without an error.
package codec

import (
	"cmp"
	"encoding"
	"encoding/gob"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// field is one field of a struct, as a codec sees it.
type field struct {
	name   string
	typ    reflect.Type
	index  []int // through embedded structs
	tagged bool  // its tag gives its name
	quoted bool  // it is an integer with the option ",string"
}

var (
	jsonMarshalers = []reflect.Type{reflect.TypeFor[json.Marshaler](), reflect.TypeFor[encoding.TextMarshaler]()}
	allMarshalers  = slices.Concat(jsonMarshalers, []reflect.Type{reflect.TypeFor[encoding.BinaryMarshaler](), reflect.TypeFor[gob.GobEncoder]()})
)

var jsonFieldsByType sync.Map // reflect.Type to []field

// jsonFields returns the fields that encoding/json writes for a struct.
func jsonFields(t reflect.Type) []field {
	known, _ := jsonFieldsByType.Load(t)
	fields, ok := known.([]field)
	if !ok {
		fields = flatten(t)
		jsonFieldsByType.Store(t, fields)
	}
	return fields
}

// flatten goes through the embedded structs level by level. A name belongs to
// the first level that has it, and there to its only field or its only tagged one.
func flatten(t reflect.Type) (fields []field) {
	taken, visited := make(map[string]bool), make(map[reflect.Type]bool)
	for level := []field{{typ: t}}; len(level) > 0; {
		var named, embedded []field
		for _, parent := range level {
			visited[parent.typ] = true
			own, inner := declaredFields(parent)
			named, embedded = append(named, own...), append(embedded, inner...)
		}
		for i, f := range named {
			rival := func(other field) bool { return other.name == f.name && (other.tagged || !f.tagged) }
			if !taken[f.name] && !slices.ContainsFunc(named[:i], rival) && !slices.ContainsFunc(named[i+1:], rival) {
				fields = append(fields, f)
			}
		}
		for _, f := range named {
			taken[f.name] = true
		}
		level = slices.DeleteFunc(embedded, func(f field) bool { return visited[f.typ] })
	}
	return fields
}

// declaredFields returns a struct's own JSON fields, and the structs whose fields
// it takes in.
func declaredFields(parent field) (named, embedded []field) {
	for f := range parent.typ.Fields() {
		tag := f.Tag.Get("json")
		name, options, _ := strings.Cut(tag, ",")
		index, target := slices.Concat(parent.index, f.Index), f.Type
		if target.Kind() == reflect.Pointer {
			target = target.Elem()
		}
		embedsStruct := f.Anonymous && target.Kind() == reflect.Struct
		switch {
		case tag == "-", !f.IsExported() && !embedsStruct:
		case embedsStruct && name == "":
			embedded = append(embedded, field{typ: target, index: index})
		default:
			isInteger := reflect.Int <= target.Kind() && target.Kind() <= reflect.Uintptr
			named = append(named, field{
				name: cmp.Or(name, f.Name), typ: f.Type, index: index, tagged: name != "",
				quoted: isInteger && slices.Contains(strings.Split(options, ","), "string"),
			})
		}
	}
	return named, embedded
}

// goFields returns the fields that code in the package pkg can reach, or all if
// pkg is empty. Any tag may rename a field, so it is part of the name.
func goFields(t reflect.Type, pkg string) (fields []field) {
	for f := range t.Fields() {
		if f.IsExported() || f.Anonymous || pkg == "" || f.PkgPath == pkg {
			fields = append(fields, field{name: f.Name + string(f.Tag), typ: f.Type})
		}
	}
	return fields
}
