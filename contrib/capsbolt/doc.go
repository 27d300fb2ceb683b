// Package capsbolt keeps the state of local rediscaps limiters in one file, with bbolt.
//
// Give the result of [Open] to any number of limiters, as the Journal of a
// rediscaps.CountConfig. One process at a time can have the file. The room of
// expired state is used again, but the file never shrinks.
//
// # The file
//
// It is a bbolt database with one bucket, "rediscaps-1", whose name ends with the version of
// this format. The bucket has an entry for each of the journal's keys:
//
//	key    the journal's key; if that is longer than 1,024 bytes, those and then its SHA-256
//	value  a checksum, in 4 bytes, big-endian: the CRC-32C of the entry's key and the rest of its value
//	       the length of the journal's key beyond 1,024 bytes, as an unsigned varint, and those bytes
//	       the journal's value
//
// The bucket's sequence number is the sum of all the checksums, so that a lost entry shows.
// The journal's keys and values are the limiters', and have a version of their own.
package capsbolt
