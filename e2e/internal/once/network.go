package once

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
)

// lossyNetwork loses replies inside the client. A proxy could not, since Sentinels and Clusters
// give out their servers' own addresses.
type lossyNetwork struct {
	on   atomic.Bool
	lost atomic.Int64
}

// oneReplyIn is lost with its connection, after the command has run.
const oneReplyIn = 20

func (n *lossyNetwork) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return lossyConn{conn, n}, nil
}

type lossyConn struct {
	net.Conn
	network *lossyNetwork
}

func (c lossyConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if n > 0 && c.network.on.Load() && rand.N(oneReplyIn) == 0 {
		c.network.lost.Add(1)
		_ = c.Close()
		return 0, io.EOF
	}
	return n, err
}
