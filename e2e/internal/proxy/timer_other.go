//go:build !linux

package proxy

import "time"

// timer is time.Sleep, which is precise enough where the runtime waits in kqueue.
type timer struct{}

func newTimer() (timer, error) { return timer{}, nil }

func (timer) sleep(d time.Duration) error {
	time.Sleep(d)
	return nil
}

func (timer) close() {}
