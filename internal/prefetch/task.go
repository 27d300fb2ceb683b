package prefetch

import (
	"context"
	"slices"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// task is a call of the store in the background.
//
// What follows the call runs the user's observer, which may call the limiter. So
// only Drain waits until a task is done, or the observer would wait for itself.
type task struct {
	told chan struct{} // closed when the store has answered
	done chan struct{}
}

func newTask() *task { return &task{told: make(chan struct{}), done: make(chan struct{})} }

// inBackground starts a task on the counter. call runs without the lock.
func (c *counter) inBackground(call func() (report func())) *task {
	t := newTask()
	c.tasks = append(c.tasks, t)
	go t.run(call, c)
	return t
}

// InBackground runs a call of the store as a task on the given counters, so that a request
// which they refuse waits for it. report follows the call.
func (l *Pool) InBackground(on []store.Counter, call func() (report func())) {
	t, counters := newTask(), make([]*counter, len(on))
	for i, id := range on {
		s := l.lock(id)
		counters[i] = s.counter(id)
		counters[i].tasks = append(counters[i].tasks, t)
		s.mu.Unlock()
	}
	go t.run(call, counters...)
}

// run takes the task off the given counters at its end.
func (t *task) run(call func() (report func()), counters ...*counter) {
	report := call()
	for _, c := range counters {
		c.shard.mu.Lock()
		c.noteChange()
		c.shard.mu.Unlock()
	}
	close(t.told)

	report()
	for _, c := range counters {
		c.shard.mu.Lock()
		c.tasks = slices.DeleteFunc(c.tasks, func(other *task) bool { return other == t })
		c.shard.mu.Unlock()
	}
	close(t.done)
}

// awaitStore waits until the store has answered all the tasks.
func awaitStore(ctx context.Context, tasks []*task) error {
	for _, t := range tasks {
		if err := flight.Await(ctx, t.told); err != nil {
			return err
		}
	}
	return nil
}
