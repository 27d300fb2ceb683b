package judge

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// Reads is the verdict on the cache.
type Reads struct {
	Excused   int // older than a completed Delete, in one of the documented cases
	Unexcused int
	Breaches  []error
}

// Cache checks that no read is older than a Delete or Clear that had returned nil when the read began,
// that reads fail only when their loader may, and that there are hits again after healed.
func Cache(h *history.History, healed time.Time) Reads {
	var completed [history.Tenants][]*history.Invalidation
	for _, inv := range h.Invalidations {
		if inv.Err == "" {
			completed[inv.Tenant] = append(completed[inv.Tenant], inv)
		}
	}

	var verdict Reads
	var stale, failed error
	noHits := errors.New("the cache served no hit after the fault")
	for _, read := range h.Reads {
		if read.Err != "" {
			if !mayFail(h, read.Call) {
				failed = fmt.Errorf("GetOrLoad failed while its loader worked: %+v", *read)
			}
			continue
		}
		if read.Doc.Loader != read.Worker && read.Doc.Load.From.After(healed) {
			noHits = nil
		}
		missed, excused := missedBy(h, read, completed[read.Tenant])
		switch {
		case excused:
			verdict.Excused++
		case missed != nil:
			verdict.Unexcused++
			stale = fmt.Errorf("read %+v is older than the completed invalidation %+v", *read, *missed)
		}
	}
	verdict.Breaches = slices.DeleteFunc([]error{stale, failed, noHits}, func(err error) bool { return err == nil })
	return verdict
}

// missedBy returns an invalidation that read is older than, if possible one without an excuse.
func missedBy(h *history.History, read *history.Read, completed []*history.Invalidation) (missed *history.Invalidation, excused bool) {
	for _, inv := range completed {
		if inv.Version <= read.Doc.Version || !inv.To.Before(read.From) {
			continue
		}
		if !slices.ContainsFunc(h.Rollbacks, inv.Overlaps) && !sharedWhileCutOff(h, read, inv) {
			return inv, false
		}
		missed = inv
	}
	return missed, missed != nil
}

// sharedWhileCutOff reports whether read joined a running load in a process that could not hear of inv.
func sharedWhileCutOff(h *history.History, read *history.Read, inv *history.Invalidation) bool {
	running := read.Doc.Load
	running.To = running.To.Add(history.Timeout) // it may go on to wait for Redis
	return (read.Fallback || disturbed(h, read.Call)) &&
		read.Doc.Loader == read.Worker && inv.Worker != read.Worker &&
		running.Contains(history.Span{From: inv.To, To: read.From})
}

// mayFail reports whether the loader could fail: it had no database, or was frozen past its deadline.
func mayFail(h *history.History, c history.Call) bool {
	return disturbed(h, c) && slices.ContainsFunc(h.Outages, func(outage history.Outage) bool {
		return outage.Failure == history.DatabaseDown || outage.Failure == history.BothDown || outage.Failure == history.WorkerFrozen
	})
}
