package rediscaps

import (
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

func init() {
	for _, name := range []string{"set", "lease", "fill", "refresh_begin", "refresh_finish", "scan"} {
		ScriptNames[link.NewScript(script.Source(luaFiles, name)).SHA()] = name
	}
}
