package capsbolt_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsbolt"
)

func newPath(t testing.TB) string { return filepath.Join(t.TempDir(), "limits.db") }

func open(t testing.TB, path string) *capsbolt.Journal {
	t.Helper()
	journal, err := capsbolt.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, journal.Close()) })
	return journal
}

func limiterOn(t testing.TB, journal rediscaps.Journal, limits ...rediscaps.Limit) *rediscaps.CountLimiter {
	t.Helper()
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: limits, Journal: journal})
	require.NoError(t, err)
	return limiter
}

func content(t *testing.T, journal *capsbolt.Journal, prefix string) map[string][]byte {
	t.Helper()
	found := make(map[string][]byte)
	require.NoError(t, journal.Load(prefix, func(key string, value []byte) error {
		found[key] = value
		return nil
	}))
	return found
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

func TestLoadGivesWhatWasWrittenUnderAPrefix(t *testing.T) {
	path, long := newPath(t), strings.Repeat("b", 40_000)
	journal := open(t, path)
	require.NoError(t, journal.Write(map[string][]byte{"a": {1}, "b": {2}, "bb": {3}, long + "1": {4}, long + "2": {5}, "c": {6}}))
	require.NoError(t, journal.Write(map[string][]byte{"b": {}, "bb": nil, "never": nil}))
	require.NoError(t, journal.Close())

	journal = open(t, path)
	assert.Equal(t, map[string][]byte{"b": {}, long + "1": {4}, long + "2": {5}}, content(t, journal, "b"))
	assert.Equal(t, map[string][]byte{long + "2": {5}}, content(t, journal, long+"2"))
	stop := errors.New("stop")
	require.ErrorIs(t, journal.Load("", func(string, []byte) error { return stop }), stop)
}

func TestAClosedJournalAdmitsNobody(t *testing.T) {
	journal := open(t, newPath(t))
	limiter := limiterOn(t, journal, hourly)
	require.NoError(t, journal.Close())
	err := limiter.Spend(t.Context(), rediscaps.For("acme"))
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, fs.ErrClosed)
}

func assertRefused(t *testing.T, path, cause string) {
	t.Helper()
	before := readFile(t, path)
	_, err := capsbolt.Open(path)
	require.ErrorContains(t, err, cause)
	require.ErrorContains(t, err, path)
	assert.True(t, bytes.Equal(before, readFile(t, path)), "the file has changed")
}

func TestAFileThatIsNotOursToReadIsLeftAsItIs(t *testing.T) {
	for bucket, cause := range map[string]string{"rediscaps-2": "a later version", "users": "not a journal"} {
		path := newPath(t)
		db, err := bbolt.Open(path, 0o600, nil)
		require.NoError(t, err)
		require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
			_, err := tx.CreateBucket([]byte(bucket))
			return err
		}))
		require.NoError(t, db.Close())
		assertRefused(t, path, cause)
	}
	for _, lines := range []int{1, 10_000} {
		path := newPath(t)
		require.NoError(t, os.WriteFile(path, bytes.Repeat([]byte("limits: []\n"), lines), 0o600))
		assertRefused(t, path, "not a journal")
	}
	_, err := capsbolt.Open(t.TempDir())
	require.ErrorContains(t, err, "not a regular file")
}

var damages = flag.Int("damages", 300, "how many damaged files to try")

func TestDamageIsReportedUnlessItChangesNothing(t *testing.T) {
	path, want := newPath(t), make(map[string][]byte)
	journal := open(t, path)
	for range 3 {
		changes := make(map[string][]byte)
		for range 100 {
			key := fmt.Sprint("key", len(want))
			want[key] = bytes.Repeat([]byte(key), 8)
			changes[key] = want[key]
		}
		require.NoError(t, journal.Write(changes))
	}
	require.NoError(t, journal.Close())
	whole, page := readFile(t, path), os.Getpagesize()
	pages := len(bytes.TrimRight(whole, "\x00"))/page + 1

	random, reported := rand.New(rand.NewPCG(1, 2)), 0
	for i := range *damages {
		data, at := bytes.Clone(whole), random.IntN(pages)*page
		switch i % 5 {
		case 0:
			data = data[:1+at+random.IntN(page)]
		case 1:
			clear(data[at : at+page])
		case 2:
			data[at+random.IntN(page)] ^= 1 << random.IntN(8)
		default: // A page's structure is at its start.
			data[at+random.IntN(80)] ^= 1 << random.IntN(8)
		}
		require.NoError(t, os.Remove(path))
		require.NoError(t, os.WriteFile(path, data, 0o600))
		if journal, err := capsbolt.Open(path); err == nil {
			require.Equal(t, want, content(t, journal, ""), "damage %d", i)
			require.NoError(t, journal.Write(want), "damage %d", i)
			require.Equal(t, want, content(t, journal, ""), "damage %d", i)
			require.NoError(t, journal.Close())
		} else {
			reported++
			require.Regexp(t, "damaged|later version", err.Error(), "damage %d", i)
			require.True(t, bytes.Equal(data, readFile(t, path)), "damage %d", i)
		}
	}
	assert.Greater(t, reported, *damages/3)
}

var (
	hourly  = rediscaps.Limit{Namespace: "shop", Name: "hourly", Max: 1e9, Window: time.Hour}
	monthly = rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 1e9, Period: rediscaps.Month}
)

const sample = "testdata/version-1.db"

var writeSample = flag.Bool("write-sample", false, "write "+sample+", which must not exist")

// The sample was written at the start of a synctest bubble's time, and must never be written again.
func TestTheSampleOfVersion1IsReadWhole(t *testing.T) {
	acme := rediscaps.For("acme")
	limits := []rediscaps.Limit{
		hourly, monthly,
		{Namespace: "shop", Name: "bucket", Max: 60, Window: time.Hour, Refill: true},
		{Namespace: "shop", Name: "daily", Max: 5, Period: rediscaps.Day},
		{Namespace: "shop", Name: "sliding", Max: 1000, Window: time.Hour, Sliding: true},
		{Namespace: "shop", Name: "running", Max: 1000, Concurrent: true},
	}
	start := func(t *testing.T, path string) *rediscaps.CountLimiter {
		limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
			Limits: limits, Journal: open(t, path),
			CreditFunc: func(context.Context, rediscaps.Key) ([]rediscaps.Credit, error) {
				return []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)}}, nil
			},
		})
		require.NoError(t, err)
		return limiter
	}
	if *writeSample {
		require.NoFileExists(t, sample)
		synctest.Test(t, func(t *testing.T) {
			limiter := start(t, sample)
			require.NoError(t, limiter.Record(t.Context(), acme.ID("paid").N(7)))
			_, err := limiter.Reserve(t.Context(), acme.ID("open").N(20).Lease(time.Hour))
			require.NoError(t, err)
		})
	}
	synctest.Test(t, func(t *testing.T) {
		path := newPath(t)
		require.NoError(t, os.WriteFile(path, readFile(t, sample), 0o600))
		time.Sleep(10 * time.Minute)
		limiter := start(t, path)
		counters := func() (shown []string) {
			counters, err := limiter.Counters(t.Context(), acme)
			require.NoError(t, err)
			for _, c := range counters {
				shown = append(shown, fmt.Sprintf("%s %d+%d %v", c.Key.Limit, c.Used, c.Reserved, c.ResetsIn))
			}
			return shown
		}
		assert.Equal(t, []string{
			"hourly 27+0 50m0s", "monthly 7+20 743h50m0s", "bucket 17+0 17m0s", "daily 7+20 23h50m0s", "sliding 27+0 52m0s", "running 0+20 0s",
		}, counters())

		require.NoError(t, limiter.Refund(t.Context(), acme.ID("paid")))
		held, err := limiter.Resume(t.Context(), acme.ID("open"))
		require.NoError(t, err)
		require.NoError(t, held.Commit(t.Context()))
		assert.Equal(t, []string{
			"hourly 20+0 50m0s", "monthly 20+0 743h50m0s", "bucket 10+0 10m0s", "daily 20+0 23h50m0s", "sliding 20+0 52m0s", "running 0+0 0s",
		}, counters())

		time.Sleep(24 * time.Hour)
		left, err := limiter.Available(t.Context(), acme)
		require.NoError(t, err)
		assert.EqualValues(t, 5+50-15, left, "the credit has given 15")
	})
}
