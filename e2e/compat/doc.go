// Package compat tests that a process of the released commit, which
// .ci/released names, can share a Redis with a process of this tree:
//
//	REDISCAPS_REDIS_SERVER=redis-server go test -count=1 .
//
// The tests build cmd/worker against each, which needs git's history. They need
// -count=1 because the test cache knows nothing of those builds.
//
// A worker's CountConfig travels as JSON, so a test can give today's worker a
// new setting or kind of limit with no change to the worker. Code that calls a
// new method goes in a file of internal/worker with "//go:build !released".
package compat
