package limitador

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// reload renames a new file over the limits, and returns the version and the errors that /status then has.
func (s *running) reload(limits string) (version, errorsSince int) {
	before := s.get("/status").body
	require.NoError(s.t, os.WriteFile(s.file+".new", []byte(limits), 0o600))
	require.NoError(s.t, os.Rename(s.file+".new", s.file))
	eventually(s.t, func() bool { return s.get("/status").body != before })
	var status struct {
		Started string `json:"started_at"`
		Version int    `json:"config_version"`
		Errors  int    `json:"config_err_since"`
	}
	require.NoError(s.t, json.Unmarshal([]byte(s.get("/status").body), &status))
	assert.Regexp(s.t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}$`, status.Started)
	return status.Version, status.Errors
}

func TestAReloadKeepsOnlyTheCountersOfLimitsThatStay(t *testing.T) {
	eachStore(t, func(t *testing.T, storage ...string) {
		s := start(t, shop, storage...)
		require.Equal(t, granted, s.ask("shop", 5, annPosts))

		version, failures := s.reload("- {namespace: shop}")
		assert.Equal(t, []int{0, 1}, []int{version, failures})
		assert.Equal(t, overLimit, s.ask("shop", 1, annPosts))

		version, failures = s.reload("- {namespace: shop, name: all, seconds: 3600, max_value: 7, conditions: [], variables: []}")
		assert.Equal(t, []int{1, 0}, []int{version, failures})
		assert.Equal(t, map[string]uint64{"all": 2}, s.remaining())
		assert.Equal(t, overLimit, s.ask("shop", 3))

		s.reload(shop)
		assert.Equal(t, map[string]uint64{"": 95}, s.remaining())

		s.reload("[]")
		assert.Equal(t, granted, s.ask("shop", 1000))
		s.reload(shop)
		assert.Empty(t, s.remaining())
		assert.Equal(t, granted, s.ask("shop", 100))
	})
}

func TestTheWatchSeesEveryKindOfChangeButNoBriefOne(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		write := func(name, text string) {
			require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		}
		link := func(target, name string) {
			require.NoError(t, os.Symlink(target, filepath.Join(dir, "link")))
			require.NoError(t, os.Rename(filepath.Join(dir, "link"), filepath.Join(dir, name)))
		}
		write("v1/limits", "first")
		link("v1", "..data")
		link("..data/limits", "limits")
		applied := make(chan string, 10)
		f := &watchedFile{path: filepath.Join(dir, "limits"), apply: func(_ context.Context, data []byte) error {
			applied <- string(data)
			return nil
		}}
		require.NoError(t, f.load(t.Context(), f.read()))
		go f.watch(t.Context(), func(error) {})
		time.Sleep(pollEvery / 2)

		for _, step := range []struct {
			text  string
			lasts time.Duration
		}{{"half writ", pollEvery}, {"", 3 * time.Second}, {"written", time.Second}, {"", 6 * time.Second}} {
			write("v1/limits", step.text)
			time.Sleep(step.lasts)
		}
		write("v2/limits", "swapped")
		link("v2", "..data")
		time.Sleep(time.Second)

		var all []string
		for len(applied) > 0 {
			all = append(all, <-applied)
		}
		assert.Equal(t, "first,written,,swapped", strings.Join(all, ","))
	})
}
