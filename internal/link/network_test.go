package link_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// network is the path to a server. It carries the link's own connections too,
// which a tap does not see.
type network struct {
	t       *testing.T
	frozen  sync.RWMutex
	dialErr atomic.Pointer[error]

	// Replies on all connections share bytesPerSecond, if that is set.
	bytesPerSecond atomic.Int64
	mu             sync.Mutex
	busyUntil      time.Time
}

func newNetwork(t *testing.T, options redis.Options) (*redis.Client, *network) {
	n := &network{t: t}
	if options.Dialer = n.dial; options.Addr == "" {
		options.Addr = redistest.Start(t)
	}
	client := redis.NewClient(&options)
	t.Cleanup(func() { _ = client.Close() })
	return client, n
}

// freeze lets no command through, on any connection.
func (n *network) freeze() (thaw func()) {
	n.frozen.Lock()
	thaw = sync.OnceFunc(n.frozen.Unlock)
	n.t.Cleanup(thaw)
	return thaw
}

func (n *network) dial(ctx context.Context, protocol, addr string) (net.Conn, error) {
	if err := n.dialErr.Load(); err != nil {
		return nil, *err
	}
	conn, err := new(net.Dialer).DialContext(ctx, protocol, addr)
	if err != nil {
		return nil, err
	}
	return &networkConn{Conn: conn, network: n}, nil
}

type networkConn struct {
	net.Conn
	network *network
}

func (c *networkConn) Write(data []byte) (int, error) {
	c.network.frozen.RLock()
	defer c.network.frozen.RUnlock()
	return c.Conn.Write(data)
}

func (c *networkConn) Read(data []byte) (int, error) {
	n, rate := c.network, c.network.bytesPerSecond.Load()
	if rate == 0 {
		return c.Conn.Read(data)
	}
	size, err := c.Conn.Read(data[:min(len(data), 64<<10)])
	n.mu.Lock()
	if now := time.Now(); n.busyUntil.Before(now) {
		n.busyUntil = now
	}
	n.busyUntil = n.busyUntil.Add(time.Duration(size) * time.Second / time.Duration(rate))
	arrives := n.busyUntil
	n.mu.Unlock()
	time.Sleep(time.Until(arrives))
	return size, err
}
