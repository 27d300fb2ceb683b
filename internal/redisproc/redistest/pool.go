package redistest

import (
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// envCluster, if set beside redisproc.EnvBinary, makes a Pool lend Clusters.
const envCluster = "REDISCAPS_CLUSTER"

// OnCluster reports whether a Pool lends Clusters of three primaries.
func OnCluster() bool { return os.Getenv(envCluster) != "" && os.Getenv(redisproc.EnvBinary) != "" }

// Pool lends real servers or Clusters, each to one test at a time, so that tests
// can run in parallel and need not each wait seconds for a Cluster to form. It
// starts another when all are lent. The zero Pool is ready to use.
type Pool struct {
	mu    sync.Mutex
	idle  [][]*redisproc.Server
	stops []func()
}

// Lend returns the addresses of a deployment with no keys, which no other test
// has until this one ends. Scripts and settings stay from one test to the next.
func (p *Pool) Lend(t testing.TB) (addrs []string) {
	t.Helper()
	nodes := p.takeIdle()
	if nodes == nil {
		var err error
		nodes, err = p.start()
		require.NoError(t, err)
	}
	for _, node := range nodes {
		require.NoError(t, node.Do("FLUSHALL").Err())
		addrs = append(addrs, node.Addr)
	}
	t.Cleanup(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = append(p.idle, nodes)
	})
	return addrs
}

func (p *Pool) takeIdle() (nodes []*redisproc.Server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) > 0 {
		nodes, p.idle = p.idle[0], p.idle[1:]
	}
	return nodes
}

func (p *Pool) start() ([]*redisproc.Server, error) {
	binary := os.Getenv(redisproc.EnvBinary)
	if OnCluster() {
		// No node fails here, so a busy machine must not pass for a failure.
		cluster, err := redisproc.StartCluster(binary, 3, 0, "--cluster-node-timeout", "15000")
		if err != nil {
			return nil, err
		}
		p.own(cluster.Stop)
		return cluster.Servers, nil
	}
	server, err := redisproc.Start(binary)
	if err != nil {
		return nil, err
	}
	p.own(server.Stop)
	return []*redisproc.Server{server}, nil
}

func (p *Pool) own(stop func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stops = append(p.stops, stop)
}

// Stop stops every server. Call it from TestMain, after the tests.
func (p *Pool) Stop() {
	for _, stop := range p.stops {
		stop()
	}
}
