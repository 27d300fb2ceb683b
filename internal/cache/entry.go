package cache

import (
	"crypto/sha1" //nolint:gosec // the only digest that Redis's Lua has
	"encoding/hex"
	"fmt"
	"math/rand/v2"
)

// tokenSize is the length of a generation, a holder's id and a nonce.
const tokenSize = 16

func newToken() string {
	return fmt.Sprintf("%016x", rand.Uint64()) //nolint:gosec // it must be unique, not secret
}

// entry is a cache entry as stored: its generation, its kind and its body. It
// is empty if there is none.
type entry string

// kind is written as one byte. lua/entry.lua has those that the scripts need.
type kind string

const (
	kindValue    kind = "v"
	kindShaped   kind = "s" // a value after its shape and a space
	kindNotFound kind = "n"
	kindLease    kind = "l"
	kindFresh    kind = "f" // only in a marker
)

func (e entry) kind() kind {
	if len(e) <= tokenSize {
		return ""
	}
	return kind(e[tokenSize : tokenSize+1])
}

func (e entry) body() string { return string(e[tokenSize+1:]) }

// holder returns the id of the load that took a lease.
func (e entry) holder() string { return e.body()[:min(len(e.body()), tokenSize)] }

// heldBy reports whether the entry is a lease of the given holder.
func (e entry) heldBy(holder string) bool { return e.kind() == kindLease && e.holder() == holder }

// digest names the entry to a script. It is empty if the entry is.
func (e entry) digest() string {
	if e == "" {
		return ""
	}
	sum := sha1.Sum([]byte(e)) //nolint:gosec // as above
	return hex.EncodeToString(sum[:])
}
