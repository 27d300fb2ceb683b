package httpwatch

import (
	"errors"
	"net"
	"runtime"
	"sync"
)

// Socket follows a hijacked connection, which can outlive its handler. The zero
// value has no connection.
type Socket struct {
	mu         sync.Mutex
	open       net.Conn // or nil
	revoked    bool
	afterClose func()
}

// AfterClose calls f when the connection is closed, or at once if none is open.
// s may be nil.
func (s *Socket) AfterClose(f func()) {
	if s != nil {
		s.mu.Lock()
		if s.open != nil {
			s.afterClose = f
			s.mu.Unlock()
			return
		}
		s.mu.Unlock()
	}
	f()
}

// Revoke closes the connection, also one that is hijacked later.
func (s *Socket) Revoke() {
	s.mu.Lock()
	s.revoked = true
	open := s.open
	s.mu.Unlock()
	if open != nil {
		_ = open.Close()
		s.closed()
	}
}

func (s *Socket) follow(conn net.Conn) net.Conn {
	s.mu.Lock()
	s.open = conn
	revoked := s.revoked
	s.mu.Unlock()
	if revoked {
		s.Revoke()
	}
	followed := &followedConn{Conn: conn, socket: s}
	// The runtime closes a connection that was dropped, without calling Close.
	runtime.AddCleanup(followed, func(s *Socket) { go s.closed() }, s)
	return followed
}

func (s *Socket) closed() {
	s.mu.Lock()
	f := s.afterClose
	s.open, s.afterClose = nil, nil
	s.mu.Unlock()
	if f != nil {
		f()
	}
}

type followedConn struct {
	net.Conn
	socket *Socket
}

func (c *followedConn) Close() error {
	defer c.socket.closed()
	return c.Conn.Close()
}

// Read keeps c from counting as dropped while its last holder waits for data.
func (c *followedConn) Read(p []byte) (int, error) {
	defer runtime.KeepAlive(c)
	return c.Conn.Read(p)
}

// CloseWrite lets a proxy pass on the end of one direction.
func (c *followedConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// NetConn returns the server's own connection, for its options. Closing that goes unseen.
func (c *followedConn) NetConn() net.Conn {
	if outer, ok := c.Conn.(*followedConn); ok {
		return outer.NetConn()
	}
	return c.Conn
}
