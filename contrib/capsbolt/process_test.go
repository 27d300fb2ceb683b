//go:build linux

package capsbolt_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

const childFile, childRound = "CAPSBOLT_TEST_FILE", "CAPSBOLT_TEST_ROUND"

const callers = 8

// charge charges 1, by Spend or by a reservation.
func charge(ctx context.Context, limiter *rediscaps.CountLimiter, tenant, id string, reserve bool) error {
	req := rediscaps.For(tenant).ID(id)
	if !reserve {
		return limiter.Spend(ctx, req)
	}
	held, err := limiter.Reserve(ctx, req.Lease(time.Hour))
	if err != nil {
		return err
	}
	return held.Commit(ctx)
}

// chargeUntilKilled prints each charge once it is acknowledged.
func chargeUntilKilled(t *testing.T, path string) {
	limiter := limiterOn(t, open(t, path), hourly, monthly)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for n := 0; ; n++ {
				tenant, id := fmt.Sprint("tenant", caller), fmt.Sprint(os.Getenv(childRound), "-", n)
				if !assert.NoError(t, charge(ctx, limiter, tenant, id, n%2 == 0)) {
					return
				}
				fmt.Println(tenant, id)
			}
		})
	}
	wg.Wait()
}

func TestAKilledProcessLosesNothingThatItAcknowledged(t *testing.T) {
	if path := os.Getenv(childFile); path != "" {
		chargeUntilKilled(t, path)
		return
	}
	path, random, charged := newPath(t), rand.New(rand.NewPCG(1, 2)), make(map[string]int64)
	for round := range 12 {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childFile+"="+path, fmt.Sprint(childRound, "=", round))
		output, err := child.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, child.Start())
		lines, acknowledged := bufio.NewScanner(output), make(map[string][]string)
		for n, last := 0, random.IntN(200); lines.Scan(); n++ {
			tenant, id, _ := strings.Cut(lines.Text(), " ")
			require.True(t, strings.HasPrefix(tenant, "tenant"), lines.Text())
			if acknowledged[tenant] = append(acknowledged[tenant], id); n == last {
				time.AfterFunc(time.Duration(random.IntN(3000))*time.Microsecond, func() { _ = child.Process.Kill() })
			}
		}
		require.ErrorContains(t, child.Wait(), "killed")

		journal := open(t, path)
		limiter := limiterOn(t, journal, hourly, monthly)
		for caller := range callers {
			tenant := fmt.Sprint("tenant", caller)
			for _, id := range acknowledged[tenant] {
				duplicate, ok := errors.AsType[*rediscaps.DuplicateError](charge(t.Context(), limiter, tenant, id, false))
				require.True(t, ok && !duplicate.Running, "%s %s", tenant, id)
			}
			// The call that was under way is there whole, or not at all. Either way it can be completed.
			next := fmt.Sprint(round, "-", len(acknowledged[tenant]))
			held, err := limiter.Resume(t.Context(), rediscaps.For(tenant).ID(next))
			if errors.Is(err, rediscaps.ErrNotFound) {
				require.NoError(t, charge(t.Context(), limiter, tenant, next, false))
			} else if !errors.Is(err, rediscaps.ErrDuplicate) {
				require.NoError(t, errors.Join(err, held.Commit(t.Context())))
			}
			charged[tenant] += int64(len(acknowledged[tenant])) + 1
			assertUsed(t, limiter, tenant, charged[tenant])
		}
		require.NoError(t, journal.Close())
	}
}

func assertUsed(t *testing.T, limiter *rediscaps.CountLimiter, tenant string, want int64) {
	t.Helper()
	counters, err := limiter.Counters(t.Context(), rediscaps.For(tenant))
	require.NoError(t, err)
	require.NotEmpty(t, counters)
	for _, c := range counters {
		require.Equal(t, []int64{want, 0}, []int64{c.Used, c.Reserved}, c.Key)
	}
}

func TestAFileThatIsHeldIsLeftAsItIs(t *testing.T) {
	path := newPath(t)
	open(t, path)
	assertRefused(t, path, "in use by another process")
}

// The limit on the size of files stands for a full disk. It is the whole process's, and would also
// hit go test's own log, so the test runs in a process of its own.
func TestAFullDiskAdmitsNobodyUnrecordedAndLosesNothing(t *testing.T) {
	const alone = "CAPSBOLT_TEST_ALONE"
	if os.Getenv(alone) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), alone+"=1")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "--- PASS: "+t.Name())
		return
	}
	path := newPath(t)
	journal := open(t, path)
	limiter := limiterOn(t, journal, hourly)
	var before syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &before))
	makeRoom := func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &before)) }
	defer makeRoom()
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 200 << 10, Max: before.Max}))

	var wg sync.WaitGroup
	var admitted [callers]int64
	for caller := range callers {
		wg.Go(func() {
			for failures := 0; failures < 20; {
				err := charge(t.Context(), limiter, fmt.Sprint("tenant", caller), fmt.Sprint(admitted[caller]), false)
				if err == nil {
					admitted[caller]++
				} else if failures++; assert.ErrorIs(t, err, rediscaps.ErrUnavailable) {
					assert.ErrorContains(t, err, "file too large")
				}
			}
		})
	}
	wg.Wait()
	makeRoom()

	for caller, n := range admitted {
		assertUsed(t, limiter, fmt.Sprint("tenant", caller), n)
		require.NoError(t, charge(t.Context(), limiter, fmt.Sprint("tenant", caller), fmt.Sprint(n), false))
	}
	require.NoError(t, journal.Close())
	limiter = limiterOn(t, open(t, path), hourly)
	for caller, n := range admitted {
		assertUsed(t, limiter, fmt.Sprint("tenant", caller), n+1)
	}
}
