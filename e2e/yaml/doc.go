// Package yaml tests the YAML form of limits with the common YAML libraries. It is
// a module of its own so that rediscaps depends on none of them.
package yaml
