// Package redistest gives a test a Redis of its own.
package redistest

import (
	"os"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// Start starts the server that redisproc.EnvBinary names, or else miniredis, for
// the length of the test.
func Start(t testing.TB) (addr string) {
	t.Helper()
	binary := os.Getenv(redisproc.EnvBinary)
	if binary == "" {
		return miniredis.RunT(t).Addr()
	}
	server, err := redisproc.Start(binary)
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	return server.Addr
}
