package child

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"time"
)

// Await polls ready until it returns nil. After timeout it returns the last error.
func Await(timeout time.Duration, ready func() error) error {
	deadline := time.Now().Add(timeout)
	for {
		err := ready()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("still after %v: %w", timeout, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// FreeAddr returns a loopback address that nothing listens on now.
//
// The port, and the Cluster bus port 10,000 above it, lie below those that the system gives to
// outgoing connections, so that a server that is restarted finds them still free.
func FreeAddr() (addr, port string, err error) {
	for range 100 {
		port = strconv.Itoa(10_000 + rand.IntN(10_000))
		addr = net.JoinHostPort("127.0.0.1", port)
		var l net.Listener
		if l, err = net.Listen("tcp", addr); err == nil {
			return addr, port, l.Close()
		}
	}
	return "", "", fmt.Errorf("no free port: %w", err)
}
