// Package script assembles the Lua programs in lua/.
//
// Redis has no require, so shared code is joined to each script that uses it. A
// file names what it needs in its header:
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

// Source returns lua/NAME.lua after the files that it includes, each of them
// once. It panics if a file is missing: they are embedded, so that is a typo.
func Source(files fs.FS, name string) string {
	var (
		source strings.Builder
		joined = make(map[string]bool)
		join   func(name string)
	)
	join = func(name string) {
		if joined[name] {
			return
		}
		joined[name] = true
		text, err := fs.ReadFile(files, "lua/"+name+".lua")
		if err != nil {
			panic(err)
		}
		for _, line := range includeLine.FindAllSubmatch(text, -1) {
			for included := range strings.SplitSeq(string(line[1]), ",") {
				join(strings.TrimSpace(included))
			}
		}
		source.Write(text)
	}
	join(name)
	return source.String()
}
