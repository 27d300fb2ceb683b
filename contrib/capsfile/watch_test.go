package capsfile_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

const refusedMax = 13

var errRefused = errors.New("that max is refused")

func withMax(n int) string { return fmt.Sprintf("- namespace: shop\n  name: a\n  max: %d\n", n) }

// service notes the max of each file that it is given.
type service struct {
	mu      sync.Mutex
	applied []int64
}

func (s *service) apply(limits []rediscaps.Limit) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if limits[0].Max == refusedMax {
		return errRefused
	}
	s.applied = append(s.applied, limits[0].Max)
	return nil
}

// later returns what has been applied once any change has settled.
func (s *service) later() []int64 {
	time.Sleep(5 * time.Second)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.applied
}

func TestWatchFollowsWritesAndRenamesUntilItsContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s service
		ctx, stop := context.WithCancel(t.Context())
		path := write(t, filepath.Join(t.TempDir(), "limits.yaml"), withMax(1))
		require.NoError(t, capsfile.Watch(ctx, path, s.apply))
		assert.Equal(t, []int64{1}, s.applied)

		before, err := os.Stat(path)
		require.NoError(t, err)
		require.NoError(t, os.Chtimes(write(t, path, withMax(2)), before.ModTime(), before.ModTime()))
		assert.Equal(t, []int64{1, 2}, s.later(), "the size and the time are the same")

		require.NoError(t, os.Rename(write(t, path+".new", withMax(3)), path))
		assert.Equal(t, []int64{1, 2, 3}, s.later())

		write(t, path, withMax(4))
		stop()
		assert.Equal(t, []int64{1, 2, 3}, s.later())
	})
}

func TestWatchFollowsAConfigMapsSwapOfSymlinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		publish := func(n int) {
			version := fmt.Sprint("..", n)
			write(t, filepath.Join(dir, version, "limits.yaml"), withMax(n))
			require.NoError(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
			require.NoError(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
			require.NoError(t, os.RemoveAll(filepath.Join(dir, fmt.Sprint("..", n-1))))
		}
		publish(1)
		require.NoError(t, os.Symlink("..data/limits.yaml", filepath.Join(dir, "limits.yaml")))
		var s service
		require.NoError(t, capsfile.Watch(t.Context(), filepath.Join(dir, "limits.yaml"), s.apply))
		publish(2)
		assert.Equal(t, []int64{1, 2}, s.later())
		publish(3)
		assert.Equal(t, []int64{1, 2, 3}, s.later())
	})
}

func captureLog(t *testing.T) *strings.Builder {
	log, before := new(strings.Builder), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}

func TestAFileThatIsBeingWrittenChangesNothing(t *testing.T) {
	log := captureLog(t)
	synctest.Test(t, func(t *testing.T) {
		var s service
		path := write(t, filepath.Join(t.TempDir(), "limits.yaml"), withMax(1))
		require.NoError(t, capsfile.Watch(t.Context(), path, s.apply))
		require.NoError(t, os.Remove(path))
		text := strings.TrimSpace(withMax(5000))
		for end := range len(text) + 1 { // A max of 5, 50 or 500 is valid too.
			time.Sleep(900 * time.Millisecond)
			write(t, path, text[:end])
		}
		assert.Equal(t, []int64{1, 5000}, s.later())
	})
	assert.Empty(t, log.String())
}

func TestABadFileIsLoggedOnceAndChangesNothing(t *testing.T) {
	log := captureLog(t)
	synctest.Test(t, func(t *testing.T) {
		var s service
		path := write(t, filepath.Join(t.TempDir(), "limits.yaml"), withMax(1))
		require.NoError(t, capsfile.Watch(t.Context(), path, s.apply))
		for _, text := range []string{"", withMax(-1), withMax(refusedMax)} {
			write(t, path, text)
			assert.Equal(t, []int64{1}, s.later())
		}
		require.NoError(t, os.Remove(path))
		assert.Equal(t, []int64{1}, s.later())
		write(t, path, withMax(2))
		assert.Equal(t, []int64{1, 2}, s.later())
	})
	for _, cause := range []string{"the file is empty", "limits.yaml:3:", errRefused.Error(), "no such file"} {
		assert.Equal(t, 1, strings.Count(log.String(), cause), cause)
	}
}

func TestAFailedFirstLoadIsReturnedAndEndsTheWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s service
		path := filepath.Join(t.TempDir(), "limits.yaml")
		require.ErrorIs(t, capsfile.Watch(t.Context(), path, s.apply), os.ErrNotExist)
		require.ErrorIs(t, capsfile.Watch(t.Context(), write(t, path, ""), s.apply), rediscaps.ErrConfig)
		require.ErrorIs(t, capsfile.Watch(t.Context(), write(t, path, withMax(refusedMax)), s.apply), errRefused)
		write(t, path, withMax(1))
		assert.Empty(t, s.later())
	})
}
