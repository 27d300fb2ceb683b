package rediscaps

import "github.com/rediscaps/rediscaps/internal/link"

// ScriptNames lets tests tell the scripts apart on the wire, by SHA.
var ScriptNames = func() map[string]string {
	names := make(map[string]string)
	for name, script := range map[string]*link.Script{
		"reserve": reserveScript, "read": readScript, "settle": settleScript, "extend": extendScript,
		"release": releaseScript, "invalidate": invalidateScript, "sweep": sweepScript,
		"begin": beginScript, "prolong": prolongScript, "setmax": setMaxScript, "finish": finishScript,
	} {
		names[script.SHA()] = name
	}
	return names
}()
