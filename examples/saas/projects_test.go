package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	projects = "/tenants/acme/projects"
	named    = `{"name": "site"}`
)

func TestRacingCreatesStopAtThePlanOnOneConnection(t *testing.T) {
	f := newFixture(t)
	f.db.SetMaxOpenConns(1) // A create that held it while waiting would starve Counter.
	f.redis.Flush()
	statuses := race("POST "+projects, named, f.client, f.startInstance(t))
	assert.Equal(t, map[int]int{http.StatusCreated: 3, http.StatusPaymentRequired: 37}, statuses)
	assert.Equal(t, 3, f.rows("projects"))
	assert.Equal(t, 3, f.rows("audit_log"))
}

func TestRolledBackCreateCostsNothing(t *testing.T) {
	f := newFixture(t)
	f.exec(`ALTER TABLE audit_log RENAME TO moved`)
	assert.NotContains(t, f.expect(http.StatusInternalServerError, "POST "+projects, named), "audit_log")
	f.expect(http.StatusInternalServerError, "PUT "+projects+"/a", named)
	assert.Zero(t, f.rows("projects"))

	f.exec(`ALTER TABLE moved RENAME TO audit_log`)
	f.fill(projects, named, 3)
}

func TestOnlyARealDeleteReleases(t *testing.T) {
	f := newFixture(t)
	last := f.fill(projects, named, 3)
	assert.Equal(t, map[int]int{http.StatusNoContent: 1, http.StatusNotFound: 19}, race("DELETE "+last, "", f.client))
	assert.Contains(t, f.expect(http.StatusOK, "GET /metrics", ""),
		`rediscaps_operation_duration_seconds_count{rediscaps_name="projects",rediscaps_namespace="saas",`+
			`rediscaps_op="release",rediscaps_outcome="ok",rediscaps_store="count"} 1`+"\n")
	f.fill(projects, named, 1)
}

func TestPutIsIdempotentAtTheLimit(t *testing.T) {
	f := newFixture(t)
	f.expect(http.StatusCreated, "PUT "+projects+"/a", named)
	f.fill(projects, named, 2)

	f.expect(http.StatusOK, "PUT "+projects+"/a", named)
	assert.JSONEq(t, `{"id": "a", "name": "blog"}`, f.expect(http.StatusOK, "PUT "+projects+"/a", `{"name": "blog"}`))
	f.expect(http.StatusPaymentRequired, "PUT "+projects+"/b", named)
}

func TestRacingPutsOfOneProjectTakeOneSlot(t *testing.T) {
	f := newFixture(t)
	f.editLimits("pro: 100,", "pro: 20,")
	f.client = f.startInstance(t)
	f.setPlan("pro")
	assert.Equal(t, map[int]int{http.StatusCreated: 1, http.StatusOK: 19}, race("PUT "+projects+"/a", named, f.client))
	f.fill(projects, named, 19)
}

func TestReadsAreCachedUntilAWriteOrTheTTL(t *testing.T) {
	f := newFixture(t)
	path := projects + "/a"
	get := func() string { return f.expect(http.StatusOK, "GET "+path, "") }
	f.expect(http.StatusNotFound, "GET "+path, "")
	f.expect(http.StatusCreated, "PUT "+path, named)
	assert.Contains(t, get(), "site")

	f.exec(`UPDATE projects SET name = 'behind its back'`)
	assert.Contains(t, get(), "site")
	f.redis.Advance(time.Minute)
	assert.Contains(t, get(), "behind its back")

	f.expect(http.StatusOK, "PUT "+path, `{"name": "blog"}`)
	assert.Contains(t, get(), "blog")
	f.expect(http.StatusNotFound, "GET /tenants/other/projects/a", "")
	f.expect(http.StatusNoContent, "DELETE "+path, "")
	f.expect(http.StatusNotFound, "GET "+path, "")
}

func TestAListReadsOnlyTheProjectsThatAreNotCached(t *testing.T) {
	f := newFixture(t)
	list := func() string { return f.expect(http.StatusOK, "GET "+projects, "") }
	assert.JSONEq(t, `{"projects": []}`, list())
	for _, id := range []string{"c", "a", "b"} {
		f.expect(http.StatusCreated, "PUT "+projects+"/"+id, named)
	}
	list()

	f.exec(`UPDATE projects SET name = 'behind its back'`)
	f.expect(http.StatusOK, "PUT "+projects+"/b", `{"name": "blog"}`)
	f.expect(http.StatusNoContent, "DELETE "+projects+"/c", "")
	assert.JSONEq(t, `{"projects": [{"id": "a", "name": "site"}, {"id": "b", "name": "blog"}]}`, list())
	assert.JSONEq(t, `{"projects": []}`, f.expect(http.StatusOK, "GET /tenants/other/projects", ""))

	f.redis.SetDown(true)
	assert.Contains(t, list(), "behind its back")
}

func TestAListHasPages(t *testing.T) {
	f := newFixture(t)
	for i := range pageSize + 1 {
		f.exec(fmt.Sprintf(`INSERT INTO projects VALUES ('acme', 'p%02d', 'site')`, i))
	}
	var first projectPage
	require.NoError(t, json.Unmarshal([]byte(f.expect(http.StatusOK, "GET "+projects, "")), &first))
	assert.Len(t, first.Projects, pageSize)
	assert.JSONEq(t, `{"projects": [{"id": "p50", "name": "site"}]}`, f.expect(http.StatusOK, "GET "+projects+"?after="+first.Next, ""))
	assert.Contains(t, f.expect(http.StatusBadRequest, "GET "+projects+"?after=%FF", ""), "after")
}

func TestDatabaseDecidesWhileRedisIsDown(t *testing.T) {
	f := newFixture(t)
	f.redis.SetDown(true)
	last := f.fill(projects, named, 3)
	f.expect(http.StatusOK, "GET "+last, "")
	f.setPlan("pro")
	f.create(projects, named)

	f.exec(`ALTER TABLE projects RENAME TO moved`)
	f.expect(http.StatusServiceUnavailable, "POST "+projects, named)
}
