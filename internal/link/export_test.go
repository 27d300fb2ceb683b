package link

// Queued returns how many calls wait for a server that is not sharded.
func (l *Link) Queued() int {
	ln := l.router.only
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.queued
}

// Hold keeps an idle link's calls in the queue, so that they leave in one batch.
func (l *Link) Hold() (release func()) {
	ln := l.router.only
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.senders += maxSenders
	return func() {
		ln.mu.Lock()
		defer ln.mu.Unlock()
		ln.senders -= maxSenders - 1
		go ln.drain(false)
	}
}
