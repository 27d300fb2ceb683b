package recipes

import (
	"context"
	"database/sql"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestTheManualsCodeIsThisPackages(t *testing.T) {
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	var code []byte
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		code = append(code, source...)
	}
	page, err := os.ReadFile("../../../docs/recipes.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go(.*?)```").FindAllSubmatch(page, -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		if !strings.Contains(words(string(code)), words(string(block[1]))) {
			t.Errorf("docs/recipes.md has code that is not in this package:%s", block[1])
		}
	}
}

func TestCreateDeleteAndRetry(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.mustCreate("acme", "a", "b")
	require.Error(t, f.createProject(ctx, "acme", "a", "twice"))
	require.NoError(t, f.putProject(ctx, "acme", "c", "site"), "the failed create cost nothing")
	require.NoError(t, f.putProject(ctx, "acme", "c", "blog"), "a retry needs no slot")
	assert.Equal(t, []string{"blog"}, f.page("acme", "c"))

	require.NoError(t, f.deleteProject(ctx, "acme", "never"))
	require.ErrorIs(t, f.putProject(ctx, "acme", "d", "shop"), rediscaps.ErrLimitExceeded)
	require.NoError(t, f.deleteProject(ctx, "acme", "a"))
	f.mustCreate("acme", "d")
}

func TestABatchIsAdmittedWholeAndChargedForWhatWasNew(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.mustCreate("acme", "a")
	require.ErrorIs(t, f.importProjects(ctx, "acme", []string{"b", "c", "d"}), rediscaps.ErrLimitExceeded)
	require.NoError(t, f.importProjects(ctx, "acme", nil))
	require.NoError(t, f.importProjects(ctx, "acme", []string{"a", "b"}))
	assert.Equal(t, "projects: 2 of 3", f.usage(f.projects, acme))
}

func TestAPendingRowHoldsItsSlotUntilItFails(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	require.NoError(t, f.orderMachine(ctx, "acme", "a"))
	f.redis.Flush()
	require.ErrorIs(t, f.orderMachine(ctx, "acme", "b"), rediscaps.ErrLimitExceeded)

	worker, err := newShop(f.db, f.rdb)
	require.NoError(t, err)
	require.NoError(t, worker.failMachine(ctx, "acme", "a"))
	assert.NoError(t, f.orderMachine(ctx, "acme", "b"))
}

func TestAHardCapUndoesACreateThatLostItsSlot(t *testing.T) {
	f := newFixture(t)
	create := func(id string, meanwhile func()) error {
		return createOrUndo(t.Context(), f.projects, acme, func(ctx context.Context) error {
			meanwhile()
			return f.execOne(ctx, `INSERT INTO projects VALUES ('acme', $1, '')`, id)
		}, func(ctx context.Context) error { return f.execOne(ctx, `DELETE FROM projects WHERE id = $1`, id) })
	}
	require.NoError(t, create("a", func() {}))
	assert.ErrorIs(t, create("slow", func() {
		f.redis.Flush()
		f.mustCreate("acme", "b", "c")
	}), rediscaps.ErrOverrun)
	assert.EqualValues(t, 3, f.number(`SELECT count(*) FROM projects`))
}

func TestAReplacementIsChargedTheDifference(t *testing.T) {
	f, ctx, inSite := newFixture(t), t.Context(), acme.With("project", "site")
	f.mustExec(`INSERT INTO files VALUES ('acme', 'site', 'a', 600), ('acme', 'site', 'b', 100)`)
	require.ErrorIs(t, f.replaceFile(ctx, "acme", "site", "a", 901), rediscaps.ErrLimitExceeded)
	require.NoError(t, f.replaceFile(ctx, "acme", "site", "a", 900))
	assert.Equal(t, "bytes: 1000 of 1000; files-per-project: 2 of 2", f.usage(f.files, inSite))

	f.mustExec(`INSERT INTO plan_limits VALUES ('tiny', 'bytes', 10)`)
	require.NoError(t, f.changePlan(ctx, "acme", "tiny"))
	require.NoError(t, f.replaceFile(ctx, "acme", "site", "a", 200), "a file can shrink while the tenant is over its limit")
	assert.Equal(t, "bytes: 300 of 10; files-per-project: 2 of 2", f.usage(f.files, inSite))
	assert.ErrorIs(t, f.replaceFile(ctx, "acme", "site", "none", 1), sql.ErrNoRows)
}

func TestAReplacementStartsAgainIfTheFileHasChanged(t *testing.T) {
	f := newFixture(t)
	f.mustExec(`INSERT INTO files VALUES ('acme', 'site', 'a', 600)`)
	// Between the read of a's size and the write, a shrinks and b takes the room.
	overtake := sync.OnceFunc(func() {
		f.mustExec(`UPDATE files SET size = 100`)
		f.mustExec(`INSERT INTO files VALUES ('acme', 'site', 'b', 800)`)
	})
	var err error
	f.files, err = rediscaps.NewCountLimiter(f.rdb, rediscaps.CountConfig{
		Limits: f.files.Limits(),
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			overtake()
			return f.count(ctx, key)
		},
	})
	require.NoError(t, err)
	assert.ErrorIs(t, f.replaceFile(t.Context(), "acme", "site", "a", 700), rediscaps.ErrLimitExceeded)
	assert.EqualValues(t, 100, f.number(`SELECT size FROM files WHERE id = 'a'`))
}

func TestATransferNeedsRoomAndLeavesSome(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.mustCreate("acme", "a", "b", "c")
	f.mustCreate("bolt", "x", "y")
	require.NotEmpty(t, f.page("acme", "a"))

	require.ErrorIs(t, f.transferProject(ctx, "none", "acme", "bolt"), sql.ErrNoRows)
	require.NoError(t, f.transferProject(ctx, "a", "acme", "bolt"))
	require.ErrorIs(t, f.transferProject(ctx, "b", "acme", "bolt"), rediscaps.ErrLimitExceeded)
	assert.Equal(t, "projects: 2 of 3", f.usage(f.projects, acme))
	assert.Empty(t, f.page("acme", "a"))
	assert.Equal(t, []string{"project a"}, f.page("bolt", "a"))
}

func TestAMoveWithinATenantWorksAtItsLimit(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.mustExec(`INSERT INTO files VALUES ('acme', 'site', 'a', 900), ('acme', 'site', 'b', 50), ('acme', 'blog', 'c', 50)`)
	require.ErrorIs(t, f.moveFile(ctx, "acme", "c", "blog", "site"), rediscaps.ErrLimitExceeded)
	require.NoError(t, f.moveFile(ctx, "acme", "a", "site", "blog"))
	require.NoError(t, f.moveFile(ctx, "acme", "c", "blog", "site"))
	assert.Equal(t, "bytes: 1000 of 1000; files-per-project: 1 of 2", f.usage(f.files, acme.With("project", "blog")))
}

func TestAPlanHasAddOnsAndRaisesThatExpire(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.mustExec(`INSERT INTO plan_limits VALUES ('pro', 'projects', 10), ('pro', 'files-per-project', 50), ('top', 'projects', NULL)`)
	assert.Equal(t, "projects: 0 of 3", f.usage(f.projects, acme))
	assert.Contains(t, f.usage(f.files, acme.With("project", "site")), "files-per-project: 0 of 2")

	f.mustExec(`INSERT INTO extras VALUES ('acme', 'projects', 5, NULL), ('acme', 'projects', 100, $1), ('bolt', 'projects', 7, NULL)`,
		time.Now().Add(time.Hour).UnixMilli())
	require.NoError(t, f.changePlan(ctx, "acme", "pro"))
	assert.Equal(t, "projects: 0 of 115", f.usage(f.projects, acme))
	assert.Contains(t, f.usage(f.files, acme.With("project", "site")), "files-per-project: 0 of 50")

	f.mustExec(`UPDATE extras SET expires = expires - $1`, time.Hour.Milliseconds())
	f.redis.Advance(time.Minute)
	assert.Equal(t, "projects: 0 of 15", f.usage(f.projects, acme))

	require.NoError(t, f.changePlan(ctx, "acme", "top"))
	assert.Equal(t, "projects: 0", f.usage(f.projects, acme))
	assert.ErrorIs(t, f.createProject(ctx, "nobody", "a", ""), rediscaps.ErrNotFound)
}

func TestABudgetGoesOnFromTheRowsOfItsBillingMonth(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	subscribed := time.Now().UTC().Add(-time.Hour)
	f.mustExec(`UPDATE tenants SET subscribed = $1`, subscribed.UnixMilli())
	f.mustExec(`INSERT INTO plan_limits VALUES ('free', 'exports', 3)`)
	// These were admitted before the budget existed, and one belongs to the month before.
	f.mustExec(`INSERT INTO exports VALUES ('acme', $1), ('acme', $2)`, subscribed.UnixMilli()-1, subscribed.UnixMilli())
	budget, err := f.newExportBudget()
	require.NoError(t, err)

	require.NoError(t, f.export(ctx, budget, "acme"))
	f.redis.Flush()
	require.NoError(t, f.export(ctx, budget, "acme"))
	var refusal *rediscaps.LimitError
	require.ErrorAs(t, f.export(ctx, budget, "acme"), &refusal)
	assert.Equal(t, subscribed.UnixMilli(), refusal.Counter.PeriodStart.UnixMilli())
	assert.Equal(t, "exports: 3 of 3, until "+refusal.Counter.PeriodEnd.Format(time.DateOnly), f.usage(budget, acme))
	assert.ErrorIs(t, f.export(ctx, budget, "nobody"), rediscaps.ErrNotFound)
}

func TestAUsagePageShowsWhatIsRunning(t *testing.T) {
	jobs, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "jobs", Max: 3, Concurrent: true}},
	})
	require.NoError(t, err)
	require.NoError(t, jobs.Do(t.Context(), acme, func(ctx context.Context) error {
		lines, err := usageLines(ctx, jobs, acme)
		assert.Equal(t, []string{"jobs: 1 running of 3"}, lines)
		return err
	}))
}

func TestAListPageKeepsItsOrderAndLoadsOnlyWhatIsMissing(t *testing.T) {
	f := newFixture(t)
	f.mustCreate("acme", "a", "b")
	f.page("acme", "a")
	f.mustExec(`UPDATE projects SET name = 'read again'`)
	assert.Equal(t, []string{"read again", "project a"}, f.page("acme", "b", "gone", "a"))
}

func TestOffboardingLeavesNothingAndCanBeRepeated(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	for _, tenant := range []string{"acme", "bolt"} {
		f.mustCreate(tenant, "a")
		f.page(tenant, "a")
	}
	require.NotEmpty(t, f.rdb.Keys(ctx, "*acme*").Val())
	f.redis.SetDown(true)
	require.ErrorIs(t, f.offboard(ctx, "acme"), rediscaps.ErrUnavailable)
	f.redis.SetDown(false)
	require.NoError(t, f.offboard(ctx, "acme"))

	assert.Empty(t, f.rdb.Keys(ctx, "*acme*").Val())
	assert.NotEmpty(t, f.rdb.Keys(ctx, "*bolt*").Val())
	assert.Empty(t, f.page("acme", "a"))
	assert.ErrorIs(t, f.createProject(ctx, "acme", "b", ""), rediscaps.ErrNotFound)
}

func TestAReloadKeepsTheCountersAndSurvivesABadFile(t *testing.T) {
	f, path := newFixture(t), filepath.Join(t.TempDir(), "limits.json")
	f.mustCreate("acme", "a", "b", "c")
	signalWith := func(file string) (logged string) {
		require.NoError(t, os.WriteFile(path, []byte(file), 0o600))
		signals := make(chan os.Signal, 1)
		signals <- syscall.SIGHUP
		close(signals)
		var log strings.Builder
		reloadOn(signals, f.projects, path, slog.New(slog.NewTextHandler(&log, nil)))
		return log.String()
	}

	assert.Empty(t, signalWith(`[{"namespace": "shop", "name": "projects", "max": 4}]`))
	assert.Contains(t, signalWith(`[{"namespace": "shop", "name": "projects", "max": 9`), "the old limits stay in force")
	f.redis.Advance(5 * time.Second) // MaxFunc's old answer is cached until RecheckAfter.
	f.mustCreate("acme", "d")
	assert.ErrorIs(t, f.createProject(t.Context(), "acme", "e", ""), rediscaps.ErrLimitExceeded)
}
