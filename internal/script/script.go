// Package script assembles the Lua programs in lua/.
//
// Redis has no require, so shared code is put into each script that uses it. A file
// names what it needs, and that takes the place of the line:
//
//	-- include: counter, reservation
//
// A file that no other includes is a script.
package script

import (
	"io/fs"
	"regexp"
	"strings"
)

var includeLine = regexp.MustCompile(`(?m)^-- include: (.*)$`)

// Source returns lua/NAME.lua with the files that it includes, each of them
// once. It panics if a file is missing: they are embedded, so that is a typo.
func Source(files fs.FS, name string) string { return expand(files, name, make(map[string]bool)) }

func expand(files fs.FS, name string, included map[string]bool) string {
	if included[name] {
		return ""
	}
	included[name] = true
	text, err := fs.ReadFile(files, "lua/"+name+".lua")
	if err != nil {
		panic(err)
	}
	return includeLine.ReplaceAllStringFunc(string(text), func(line string) (source string) {
		for other := range strings.SplitSeq(includeLine.FindStringSubmatch(line)[1], ",") {
			source += expand(files, strings.TrimSpace(other), included)
		}
		return source
	})
}
