// Package capsfile reads rediscaps limits from a file, and follows its changes.
//
// A file is YAML or JSON. It is a list of limits, in the form that
// [rediscaps.ParseLimits] describes, or a mapping with that list under "limits":
//
//	defaults: &shop {namespace: shop}
//	limits:
//	  - {<<: *shop, name: projects, max: 100}
//	  - {<<: *shop, name: calls, max: 600, window: 1m}
//
// The mapping's other keys are ignored, so they can hold anchors or the rest of a
// service's settings.
package capsfile
