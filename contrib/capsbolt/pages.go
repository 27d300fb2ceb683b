package capsbolt

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"math"
	"os"
	"slices"
)

// bbolt trusts its pages, also in its own Check: a damaged one can make it fault, loop, or
// hand out a page that is in use. So this file checks them first, by version 2 of bbolt's format.
const (
	headerSize  = 16 // of a page: its id, type, count of elements, and count of further pages
	elementSize = 16
	metaSize    = 56 // Its FNV-1a follows.

	branchPage, leafPage, freelistPage = 0x01, 0x02, 0x10

	bucketElement    = 0x01
	bucketHeaderSize = 16
)

var native = binary.NativeEndian

// pageCheck checks that each page is either free or in the tree, once. Its methods
// panic if an offset leads out of its page.
type pageCheck struct {
	file     *os.File
	pageSize uint64
	claimed  []bool
}

func checkPages(file *os.File, fileSize, pageSize uint64) error {
	c := pageCheck{file: file, pageSize: pageSize}
	meta, err := c.newerMeta()
	if err != nil {
		return err
	}
	root, freelist, pages := native.Uint64(meta[16:]), native.Uint64(meta[32:]), native.Uint64(meta[40:])
	if pages > fileSize/pageSize {
		return fmt.Errorf("%w: it is cut short", errDamaged)
	}
	c.claimed = make([]bool, pages)
	c.claimed[0], c.claimed[1] = true, true
	if err := c.tree(root); err != nil || freelist == math.MaxUint64 { // A file need not list its free pages.
		return err
	}
	if err := c.freelist(freelist); err != nil {
		return err
	}
	if lost := slices.Index(c.claimed, false); lost >= 0 {
		return badPage(lost)
	}
	return nil
}

func badPage[T int | uint64](id T) error { return fmt.Errorf("%w at page %d", errDamaged, id) }

func (c *pageCheck) read(id, pages uint64) ([]byte, error) {
	data := make([]byte, pages*c.pageSize)
	_, err := c.file.ReadAt(data, int64(id*c.pageSize)) //nolint:gosec // It is inside the file.
	return data, err
}

// newerMeta wants both meta pages whole. If only the newer were damaged, bbolt would
// silently go back to the write before the last.
func (c *pageCheck) newerMeta() (newer []byte, _ error) {
	for id := range uint64(2) {
		page, err := c.read(id, 1)
		if err != nil {
			return nil, err
		}
		meta, sum := page[headerSize:], fnv.New64a()
		if _, _ = sum.Write(meta[:metaSize]); sum.Sum64() != native.Uint64(meta[metaSize:]) || native.Uint64(page) != id {
			return nil, badPage(id)
		}
		if newer == nil || native.Uint64(meta[48:]) > native.Uint64(newer[48:]) {
			newer = meta
		}
	}
	return newer, nil
}

func (c *pageCheck) claim(id uint64) bool {
	if id >= uint64(len(c.claimed)) || c.claimed[id] {
		return false
	}
	c.claimed[id] = true
	return true
}

// page claims and reads a page, with those that it runs on into.
func (c *pageCheck) page(id uint64) ([]byte, error) {
	if !c.claim(id) {
		return nil, badPage(id)
	}
	page, err := c.read(id, 1)
	if err != nil {
		return nil, err
	}
	if native.Uint64(page) != id {
		return nil, badPage(id)
	}
	further := uint64(native.Uint32(page[12:]))
	for i := range further {
		if !c.claim(id + 1 + i) {
			return nil, badPage(id)
		}
	}
	rest, err := c.read(id+1, further)
	return slices.Clip(append(page, rest...)), err
}

func (c *pageCheck) tree(id uint64) error {
	page, err := c.page(id)
	if err != nil {
		return err
	}
	return c.node(id, page)
}

// node checks a branch or a leaf, and all below it. A small bucket's leaf lies in its parent's page.
func (c *pageCheck) node(id uint64, page []byte) (err error) {
	kind, count := native.Uint16(page[8:]), int(native.Uint16(page[10:]))
	if kind != leafPage && (kind != branchPage || count == 0) {
		return badPage(id)
	}
	for i := 0; i < count && err == nil; i++ {
		element := page[headerSize+i*elementSize:]
		word := func(n int) uint32 { return native.Uint32(element[4*n:]) }
		if kind == branchPage { // the key's offset and size, and a page
			_ = element[word(0):][:word(1)]
			err = c.tree(native.Uint64(element[8:]))
			continue
		}
		switch value := slices.Clip(element[word(1):][word(2):][:word(3)]); { // flags, the key's offset and size, the value's size
		case word(0)&bucketElement == 0:
		case native.Uint64(value) == 0:
			err = c.node(id, value[bucketHeaderSize:])
		default:
			err = c.tree(native.Uint64(value))
		}
	}
	return err
}

func (c *pageCheck) freelist(id uint64) error {
	page, err := c.page(id)
	if err != nil {
		return err
	}
	if native.Uint16(page[8:]) != freelistPage {
		return badPage(id)
	}
	count, ids := uint64(native.Uint16(page[10:])), page[headerSize:]
	if count == math.MaxUint16 {
		count, ids = native.Uint64(ids), ids[8:]
	}
	for i := range count {
		if !c.claim(native.Uint64(ids[8*i:])) {
			return badPage(id)
		}
	}
	return nil
}
