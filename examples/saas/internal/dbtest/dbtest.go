// Package dbtest gives a test a database of its own.
package dbtest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // the driver "pgx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// envPostgres names a PostgreSQL database to test on, in place of SQLite.
const envPostgres = "SAAS_TEST_POSTGRES_URL"

// NewSource returns an empty database: a file, or a PostgreSQL schema of its own.
func NewSource(t *testing.T) string {
	t.Helper()
	server := os.Getenv(envPostgres)
	if server == "" {
		return filepath.Join(t.TempDir(), "odd name?.db")
	}
	admin, err := sql.Open("pgx", server)
	require.NoError(t, err)
	name := "test_" + strings.ToLower(rand.Text())
	_, err = admin.ExecContext(t.Context(), "CREATE SCHEMA "+name)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), "DROP SCHEMA "+name+" CASCADE")
		assert.NoError(t, err)
		assert.NoError(t, admin.Close())
	})

	source, err := url.Parse(server)
	require.NoError(t, err)
	query := source.Query()
	query.Set("search_path", name)
	source.RawQuery = query.Encode()
	return source.String()
}
