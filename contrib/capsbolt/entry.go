package capsbolt

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
)

const (
	bucketFamily = "rediscaps-"
	bucketName   = bucketFamily + "1"

	// longestKey is well below bbolt's limit, which a counter with many variables could pass.
	longestKey = 1024

	checksumSize = 4
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// entry is a key and its value as the bucket has them. The package's comment has the format.
type entry struct{ key, value []byte }

func head(key string) []byte { return []byte(key[:min(len(key), longestKey)]) }

// newEntry has a nil value for a nil value.
func newEntry(key string, value []byte) entry {
	e := entry{key: head(key)}
	tail := key[len(e.key):]
	if tail != "" {
		digest := sha256.Sum256([]byte(key))
		e.key = append(e.key, digest[:]...)
	}
	if value != nil {
		e.value = make([]byte, checksumSize, checksumSize+binary.MaxVarintLen32+len(tail)+len(value))
		e.value = append(append(binary.AppendUvarint(e.value, uint64(len(tail))), tail...), value...)
		binary.BigEndian.PutUint32(e.value, e.computeChecksum())
	}
	return e
}

func (e entry) computeChecksum() uint32 {
	return crc32.Update(crc32.Checksum(e.key, castagnoli), castagnoli, e.value[checksumSize:])
}

// checksum returns the one that is stored, or 0 if there is none.
func (e entry) checksum() uint64 {
	if len(e.value) < checksumSize {
		return 0
	}
	return uint64(binary.BigEndian.Uint32(e.value))
}

func (e entry) intact() bool {
	return len(e.value) > checksumSize && e.checksum() == uint64(e.computeChecksum())
}

// content returns the journal's key and value. The entry must be intact.
func (e entry) content() (key string, value []byte) {
	tail, size := binary.Uvarint(e.value[checksumSize:])
	rest := e.value[checksumSize+size:]
	return string(e.key[:min(len(e.key), longestKey)]) + string(rest[:tail]), rest[tail:]
}
