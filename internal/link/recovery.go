package link

import (
	"errors"
	"sync/atomic"
	"time"
)

// recovery knows when a server's last outage ended, as far as this process saw it.
type recovery struct {
	down  atomic.Bool
	ended atomic.Pointer[time.Time]
}

// note takes the result of a call, and whether the server was down when that began.
func (r *recovery) note(wasDown bool, err error) {
	if err == nil && wasDown {
		r.ended.Store(new(time.Now()))
		r.down.Store(false)
	} else if err != nil && errors.Is(err, ErrDown) {
		r.down.Store(true)
	}
}

// time is zero if there has been no outage. A command that is sent during one is its end, if it runs.
func (r *recovery) time() time.Time {
	if r.down.Load() {
		return time.Now()
	}
	if ended := r.ended.Load(); ended != nil {
		return *ended
	}
	return time.Time{}
}
