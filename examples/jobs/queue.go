package main

import (
	"encoding/json"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	estimatePerPage = 100 // tokens
	usedPerPage     = 60
)

type job struct {
	Tenant, ID string
	Pages      int64
}

// request has a lease that outlasts the job's wait in the queue.
func (j job) request() rediscaps.Request {
	return rediscaps.For(j.Tenant).ID(j.ID).NFor("tokens", j.Pages*estimatePerPage).Lease(6 * time.Hour)
}

// queue is a directory that stands in for yours. It delivers a job until that is acknowledged.
type queue string

func (q queue) path(j job) string {
	return filepath.Join(string(q), url.QueryEscape(j.Tenant)+" "+url.QueryEscape(j.ID))
}

func (q queue) put(j job) error {
	data, err := json.Marshal(j)
	if err != nil {
		return err
	}
	return os.WriteFile(q.path(j), data, 0o600)
}

func (q queue) next() (j job, found bool, _ error) {
	files, err := os.ReadDir(string(q))
	if err != nil || len(files) == 0 {
		return j, false, err
	}
	data, err := os.ReadFile(filepath.Join(string(q), files[0].Name())) //nolint:gosec // the directory is the program's own
	if err == nil {
		err = json.Unmarshal(data, &j)
	}
	return j, err == nil, err
}

func (q queue) acknowledge(j job) error { return os.Remove(q.path(j)) } //nolint:gosec // as above
