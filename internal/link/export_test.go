package link

// Queued returns how many calls wait for a server that is not sharded.
func (l *Link) Queued() int {
	ln := l.router.only
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.queued
}
