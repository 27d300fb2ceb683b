package main

import (
	"errors"
	"net"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/rediscaps/rediscaps"
)

// database stands in for the source of truth.
type database struct {
	down  atomic.Bool // Counting fails.
	reads atomic.Int64

	mu     sync.Mutex
	notes  map[string]map[string]string // by tenant and id
	lastID int
}

func (db *database) insert(tenant, text string) (id string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.notes[tenant] == nil {
		db.notes[tenant] = make(map[string]string)
	}
	db.lastID++
	id = strconv.Itoa(db.lastID)
	db.notes[tenant][id] = text
	return id
}

func (db *database) read(tenant, id string) (string, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.reads.Add(1)
	if text, ok := db.notes[tenant][id]; ok {
		return text, nil
	}
	return "", rediscaps.ErrNotFound
}

func (db *database) delete(tenant, id string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	delete(db.notes[tenant], id)
}

func (db *database) count(tenant string) (int64, error) {
	if db.down.Load() {
		return 0, errors.New("the database is down")
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	return int64(len(db.notes[tenant])), nil
}

// cable is a redis.Limiter that can cut one client off, so that the outage
// leaves the server alone.
type cable struct{ cut atomic.Bool }

func (c *cable) Allow() error {
	if c.cut.Load() {
		// An error that the library does not know would be no outage, but a 503.
		return &net.OpError{Op: "dial", Net: "tcp", Err: errors.New("the cable is cut")}
	}
	return nil
}

func (*cable) ReportResult(error) {}
