package quota

import (
	"slices"
	"sync"
	"time"
)

// outageShare is the part of a cap's room that one process may have in flight while
// the store is down. Other processes can't see those creates, so this bounds how far
// they can pass the cap together.
const outageShare = 16

// turns lets a process's creates on one cap run a few at a time, in order.
type turns struct {
	mu           sync.Mutex
	share, taken int64
	waiting      []*turn
}

// turn is one request's part of the share. It runs out by itself, so that a create
// that waits for another, such as a nested one, can't wait for ever.
type turn struct {
	turns  *turns
	amount int64
	length time.Duration
	begun  chan struct{} // closed when the wait is over
	timer  *time.Timer   // set while it is taken
	came   bool
}

// join queues a request.
func (q *turns) join(amount int64, length time.Duration) *turn {
	q.mu.Lock()
	defer q.mu.Unlock()
	t := &turn{turns: q, amount: amount, length: length, begun: make(chan struct{})}
	q.waiting = append(q.waiting, t)
	q.handOut()
	return t
}

// setRoom takes what the last count has left. If that is nothing, those who wait are sent
// away with no turn, to be refused by one count and not by one each.
func (q *turns) setRoom(room int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.share = room / outageShare; room > 0 {
		q.handOut()
		return
	}
	for _, t := range q.waiting {
		close(t.begun)
	}
	q.waiting = nil
}

func (q *turns) handOut() {
	for len(q.waiting) > 0 && (q.taken == 0 || q.taken+q.waiting[0].amount <= q.share) {
		t := q.waiting[0]
		q.waiting, q.taken = q.waiting[1:], q.taken+t.amount
		t.timer, t.came = time.AfterFunc(t.length, t.end), true
		close(t.begun)
	}
}

// hasCome reports whether the request has been given its turn. t may be nil.
func (t *turn) hasCome() bool {
	if t == nil {
		return false
	}
	t.turns.mu.Lock()
	defer t.turns.mu.Unlock()
	return t.came
}

// end gives up the turn, or the place in the queue. t may be nil.
func (t *turn) end() {
	if t == nil {
		return
	}
	q := t.turns
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
		t.timer, q.taken = nil, q.taken-t.amount
	} else if i := slices.Index(q.waiting, t); i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
	}
	q.handOut()
}
