package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func TestMain(m *testing.M) {
	if os.Getenv(envQueue) != "" {
		main()
		return
	}
	m.Run()
}

const story = `accepted a, of 3 pages
accepted b, of 5 pages
accepted b, of 5 pages
accepted c, of 2 pages
balance: 0 used and 1000 reserved, of 1000
  a: page 1
  a: page 2
  a: page 3
  a: committed
  b: page 1
  b: page 2
the worker was killed
balance: 180 used and 700 reserved, of 1000
  b: page 1
  b: page 2
  b: page 3
  b: page 4
  b: page 5
  b: committed
the worker was killed
balance: 480 used and 200 reserved, of 1000
  b: already charged
  c: page 1
  c: page 2
  c: committed
balance: 600 used and 0 reserved, of 1000
`

func TestEachJobIsChargedOnceThoughWorkersAreKilled(t *testing.T) {
	for _, url := range []string{"", "redis://" + redistest.New(t).Addr} {
		var out strings.Builder
		require.NoError(t, run(t.Context(), url, &out))
		assert.Equal(t, story, out.String())
	}
}
