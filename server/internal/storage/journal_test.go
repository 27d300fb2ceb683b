package storage

import (
	"errors"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// fullFile has room only for small writes while it is full.
type fullFile struct {
	file
	full atomic.Bool
}

func (f *fullFile) Write(changes map[string][]byte) error {
	for _, value := range changes {
		if f.full.Load() && len(value) > 16 {
			return syscall.ENOSPC
		}
	}
	return f.file.Write(changes)
}

func TestReadyFollowsTheDiskWithNoFurtherRequests(t *testing.T) {
	s, err := Disk(filepath.Join(t.TempDir(), "data"))
	require.NoError(t, err)
	disk := &fullFile{file: s.journal.file}
	s.journal.file = disk
	limiter, err := s.NewLimiter(rediscaps.CountConfig{Limits: calls})
	require.NoError(t, err)
	require.NoError(t, s.Ready(t.Context()))

	disk.full.Store(true)
	require.ErrorIs(t, limiter.Spend(t.Context(), rediscaps.For("acme")), rediscaps.ErrUnavailable)
	for range 2 {
		require.ErrorIs(t, s.Ready(t.Context()), syscall.ENOSPC)
	}
	disk.full.Store(false)
	require.NoError(t, s.Ready(t.Context()))
	require.NoError(t, disk.Load(probeKey, func(string, []byte) error { return errors.New("the probe is left in the file") }))
	require.NoError(t, s.Close(t.Context()))
}
