// Package cache is the machinery of rediscaps.HashStore. It deals in encoded
// values, and leaves types, codecs and the checking of input to its caller.
//
// # Entries and generations
//
// An entry is one Redis string. It begins with its tenant's generation, a random
// token that has a key of its own, and counts only while the two match. So a read
// is one MGET of the generation and the entries, and clearing a tenant deletes
// one key. See entry.go.
//
// # Leases
//
// The danger for a cache is a slow load that stores an old value after a write
// has deleted it. So a caller who misses first puts a lease where the value will
// go, and the value replaces the lease only if that is still there. Anything that
// removes the entry or its generation thereby revokes the load.
//
// The lease also tells other callers to wait. Those in the same process join the
// load, and those elsewhere poll Redis. A lease is short and its holder renews
// it, so a dead process delays the others only briefly. A caller loads all that it
// has leased before it waits for anyone, so batches that overlap cannot deadlock.
// See getorload.go for the caller's side, and load.go for the load's.
//
// With MaxLoads, a load waits for a permit before it takes its leases (permits.go).
//
// # Refreshing
//
// With RefreshAfter, each entry has a second key, its marker, which expires when
// the entry is due. A reader who finds an entry but no marker serves the entry,
// and loads it again in the background (refresh.go).
//
// # Without Redis
//
// While Redis is down, loads run with no lease and store nothing. Callers share
// them within the process only (registry.go). A write that fails is remembered as
// a delete, which is sent in the background and before any other use of its key
// (pending.go).
//
// # Lost writes
//
// A server that restarts from a snapshot, or a replica that takes over, can bring
// back what was deleted or overwritten. So each write returns the id of its server,
// and the process remembers its last writes. While it uses Redis it checks those
// ids, and deletes again what a server that is gone had taken (journal.go).
package cache
