// Package clients tests the library with clients that only a new go-redis has.
package clients
