package link

import (
	"errors"
	"sync/atomic"
	"time"
)

// recovery knows when a server's last outage ended, as far as this process saw it.
type recovery struct {
	down atomic.Bool

	// changed is when an outage last began or ended on any server of the link. The
	// others may have been out too, with no call of this process to show it.
	changed *atomic.Pointer[time.Time]
}

// note takes the result of a call, and whether the server was down when that began.
func (r *recovery) note(wasDown bool, err error) {
	if err == nil && wasDown {
		r.changed.Store(new(time.Now()))
		r.down.Store(false)
	} else if err != nil && errors.Is(err, ErrDown) {
		r.begin()
	}
}

func (r *recovery) begin() {
	if !r.down.Swap(true) {
		r.changed.Store(new(time.Now()))
	}
}

// time is zero if there has been no outage. A command that is sent during one is its end, if it runs.
func (r *recovery) time() time.Time {
	if r.down.Load() {
		return time.Now()
	}
	if changed := r.changed.Load(); changed != nil {
		return *changed
	}
	return time.Time{}
}
