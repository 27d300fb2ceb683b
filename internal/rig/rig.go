// Package rig runs limiters for the tests of this module, through the public API.
//
// A [Server] is an empty Redis: miniredis, or a real server or Cluster if the
// environment names one. A [Shop] is a service under test, with a server and a table,
// and a [Gateway] is a shop whose date the test sets. A [Process] is one of their
// limiters. Its [Wire] is a client whose commands a test can hold up, break and repeat.
//
// The package imports the root, so only external test packages can use it. Each
// of them calls [Main] from its TestMain.
package rig

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

// Module returns the module's files, whichever package the test runs in.
func Module() fs.FS {
	dir, err := os.Getwd()
	if err != nil {
		panic(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return os.DirFS(dir)
		}
	}
	panic("rig: no go.mod above the working directory")
}

type program struct{ name, source string }

// scripts tells the Lua programs apart on the wire, by SHA.
var scripts = sync.OnceValue(func() map[string]program {
	module := Module()
	files, _ := fs.Glob(module, "lua/*.lua") // Only a bad pattern is an error.
	bySHA := make(map[string]program)
	for _, file := range files {
		name := strings.TrimSuffix(path.Base(file), ".lua")
		source := script.Source(module, name)
		bySHA[link.NewScript(source).SHA()] = program{name, source}
	}
	return bySHA
})
