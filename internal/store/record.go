package store

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/keys"
)

// Record guards a step with the record of a request's ID. The step runs only if the record
// still has the version that the caller has read, and then replaces it. A store does not
// look into the body: what a record means is for package quota.
//
// Limiters of one namespace may use the same ID, so a key holds a record for each.
type Record struct {
	Key    string
	Tenant string // of the key's hash tag, so empty for the record of global counters

	// Owners names the caller's limits, and Names those of the new record. A record is the
	// caller's if they share one. Both are written by [NameList].
	Owners, Names string

	// Expect is the version that was read, or NoRecord.
	Expect string

	Version, Body string
	Keep          time.Duration

	// Found is set if the step did not run because of the version.
	Found *StoredRecord
}

const (
	// NoRecord is the version of a record that does not exist.
	NoRecord = "-"

	// OnlyRead is a version that no record has.
	OnlyRead = "?"
)

// NameList joins names, each escaped and between commas.
func NameList(names []string) string {
	list := ","
	for _, name := range names {
		list += keys.Escape(name) + ","
	}
	return list
}

// StoredRecord is a record with what the store added when it wrote it.
type StoredRecord struct {
	Version, Body string

	Now, Written time.Duration // on the key's own clock
	WallTime     int64         // of the write, in Unix milliseconds

	// Stamps has one for each part that the step took or changed, in order.
	Stamps []Stamp
}

// Stamp is what only the store knew of a part.
type Stamp struct {
	// Ticket has Leased or Charged set if the step has reserved or charged anything.
	Ticket Ticket

	// Reset tells the times between a budget's resets apart.
	Reset int64
}
