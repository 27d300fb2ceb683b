package recipes

import (
	"database/sql"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/examples/saas/internal/dbtest"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

var acme = rediscaps.For("acme")

// fixture is a shop with the tenants acme and bolt, on a plan that has no rows.
type fixture struct {
	*shop
	t     *testing.T
	redis *redistest.Redis
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	driver, source := "pgx", dbtest.NewSource(t)
	if !strings.Contains(source, "://") {
		driver, source = "sqlite", "file:"+url.PathEscape(source)+"?_pragma=foreign_keys(1)&_pragma=synchronous(off)"
	}
	db, err := sql.Open(driver, source)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	db.SetMaxOpenConns(1) // A recipe that held it while it called a limiter would starve Counter.

	f := &fixture{t: t, redis: redistest.New(t)}
	f.shop, err = newShop(db, f.redis.Client)
	require.NoError(t, err)
	schema, err := os.ReadFile("schema.sql")
	require.NoError(t, err)
	f.mustExec(string(schema))
	f.mustExec(`INSERT INTO tenants VALUES ('acme', 'free', 0), ('bolt', 'free', 0)`)
	return f
}

func (f *fixture) mustExec(statement string, args ...any) {
	f.t.Helper()
	_, err := f.db.ExecContext(f.t.Context(), statement, args...)
	require.NoError(f.t, err)
}

func (f *fixture) number(query string) (n int64) {
	f.t.Helper()
	require.NoError(f.t, f.db.QueryRowContext(f.t.Context(), query).Scan(&n))
	return n
}

func (f *fixture) mustCreate(tenant string, ids ...string) {
	f.t.Helper()
	for _, id := range ids {
		require.NoError(f.t, f.createProject(f.t.Context(), tenant, id, "project "+id))
	}
}

func (f *fixture) usage(limiter *rediscaps.CountLimiter, req rediscaps.Request) string {
	f.t.Helper()
	lines, err := usageLines(f.t.Context(), limiter, req)
	require.NoError(f.t, err)
	return strings.Join(lines, "; ")
}

func (f *fixture) page(tenant string, ids ...string) []string {
	f.t.Helper()
	names, err := f.projectNames(f.t.Context(), tenant, ids)
	require.NoError(f.t, err)
	return names
}
