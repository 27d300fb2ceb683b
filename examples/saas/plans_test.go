package main

import (
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

const exports = "/tenants/acme/exports"

func TestAnEditOfTheFileHoldsWithoutARestart(t *testing.T) {
	f := newFixture(t)
	f.fill(projects, named, 3)
	f.editLimits("max: 3, plans: {", "max: 4, plans: {team: 6, ")
	require.Eventually(t, func() bool {
		_, usage := f.send("GET /tenants/acme/usage", nil)
		return strings.Contains(usage, `"projects":{"used":3,"max":4}`)
	}, 30*time.Second, 50*time.Millisecond)
	f.fill(projects, named, 1)
	f.setPlan("team")
	f.fill(projects, named, 2)
}

func TestAFileThatDoesNotFitTheServiceChangesNothing(t *testing.T) {
	for cause, edit := range map[string][2]string{
		`"files" in "saas" is missing`: {"name: files", "name: flies"},
		`no limit "flies"`:             {"name: files", "name: flies"},
		"Window":                       {"max: 1MiB", "max: 1MiB, window: 1m"},
	} {
		f := newFixture(t)
		s := &service{db: f.db, rdb: f.redis.Client}
		limits, err := capsfile.Load(f.limits)
		require.NoError(t, err)
		sets, err := splitLimits(limits)
		require.NoError(t, err)
		s.stores, err = newStores(sets, s.db, s.rdb, nil, nil)
		require.NoError(t, err)

		f.editLimits("max: 3,", "max: 4,")
		f.editLimits(edit[0], edit[1])
		limits, err = capsfile.Load(f.limits)
		require.NoError(t, err)
		require.ErrorContains(t, s.setLimits(limits), cause)
		assert.EqualValues(t, 3, s.projects.Limits()[0].Max)
	}
	require.ErrorIs(t, run(t.Context(), options{limits: "none.yaml"}, nil), os.ErrNotExist)
}

func TestATopUpCountsOnceAndOutlastsAFlush(t *testing.T) {
	f := newFixture(t)
	other := f.startInstance(t)
	other.fill(exports, "", 5)
	f.expect(http.StatusCreated, "PUT /tenants/acme/top-ups/payment-1", "")
	f.expect(http.StatusOK, "PUT /tenants/acme/top-ups/payment-1", "")
	f.expect(http.StatusNotFound, "PUT /tenants/nobody/top-ups/payment-2", "")
	other.create(exports, "")

	const want = `"exports":{"used":6,"max":105,"credit":100}`
	assert.Contains(t, f.expect(http.StatusOK, "GET /tenants/acme/usage", ""), want)
	f.redis.Flush()
	assert.Contains(t, f.expect(http.StatusOK, "GET /tenants/acme/usage", ""), want)
}

func TestATopUpCarriesWhatItHasLeftForAYear(t *testing.T) {
	f := newFixture(t)
	book := func(id string, bought time.Time, used int) {
		f.exec(`INSERT INTO top_ups VALUES ('acme', $1, 10, $2, $3)`, id, bought.UnixMilli(), bought.AddDate(1, 0, 0).UnixMilli())
		for i := range used {
			f.exec(`INSERT INTO exports VALUES ('acme', $1, $2)`, bought.UnixMilli(), id+strings.Repeat("x", i))
		}
	}
	book("expired", time.Now().AddDate(-1, -2, 0), 0)
	book("live", time.Now().AddDate(0, -1, -10), 5+8)
	f.redis.Flush()
	f.fill(exports, "", 5+2)
}
