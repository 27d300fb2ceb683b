package rediscaps

import (
	"io/fs"
	"path"
	"strings"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

// ScriptNames lets tests tell the scripts apart on the wire, by SHA.
var ScriptNames = func() map[string]string {
	names := make(map[string]string)
	files, _ := fs.Glob(luaFiles, "lua/*.lua")
	for _, file := range files {
		name := strings.TrimSuffix(path.Base(file), ".lua")
		names[link.NewScript(script.Source(luaFiles, name)).SHA()] = name
	}
	return names
}()
