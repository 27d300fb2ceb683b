package main

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const (
	files    = "/tenants/acme/files"
	annsKeys = "/tenants/acme/users/ann/keys"
	bobsKeys = "/tenants/acme/users/bob/keys"
)

var mebibyte = strings.Repeat("x", 1<<20)

func TestEachUserHasItsOwnKeys(t *testing.T) {
	f := newFixture(t)
	anns := f.fill(annsKeys, "", 2)
	f.fill(bobsKeys, "", 2)

	f.expect(http.StatusNotFound, "DELETE "+strings.Replace(anns, "/ann/", "/bob/", 1), "")
	f.expect(http.StatusNoContent, "DELETE "+anns, "")
	f.fill(bobsKeys, "", 0)
	f.fill(annsKeys, "", 1)
}

func TestOneUploadHasASizeLimit(t *testing.T) {
	f := newFixture(t)
	f.expect(http.StatusRequestEntityTooLarge, "POST "+files, mebibyte+"x")
	status, _ := f.send("POST "+files, io.MultiReader(strings.NewReader(mebibyte+"x"))) // no Content-Length
	assert.Equal(t, http.StatusRequestEntityTooLarge, status)
	assert.Zero(t, f.rows("files"))

	for _, content := range []string{"", "007", "\x00\xff<html>", mebibyte} {
		assert.Equal(t, content, f.expect(http.StatusOK, "GET "+f.create(files, content), ""))
	}
}

func TestUploadsHaveATotalAndANumber(t *testing.T) {
	f := newFixture(t)
	last := f.fill(files, mebibyte, 2)
	assert.Contains(t, f.expect(http.StatusPaymentRequired, "POST "+files, "x"), limitStorage)

	f.expect(http.StatusNoContent, "DELETE "+last, "")
	f.expect(http.StatusNotFound, "DELETE "+last, "")
	f.expect(http.StatusNotFound, "GET "+last, "")
	f.fill(files, mebibyte, 1)
	f.fill(files, "", 8)
}

func TestPlanChangeHoldsAtOnceInEveryInstance(t *testing.T) {
	f := newFixture(t)
	other := f.startInstance(t)
	other.fill(projects, named, 3)
	other.fill(annsKeys, "", 2)
	other.fill(files, mebibyte, 2)

	f.setPlan("enterprise")
	other.create(projects, named)
	other.create(annsKeys, "")
	other.create(files, mebibyte+"x")
	other.expect(http.StatusOK, "GET /tenants/acme/users/bob/usage", "") // Bob has a counter now, and no key.

	f.setPlan("free")
	other.fill(projects, named, 0)
	other.fill(annsKeys, "", 0)
	other.fill(bobsKeys, "", 2)
	other.fill(files, "x", 0)
	other.expect(http.StatusRequestEntityTooLarge, "POST "+files, mebibyte+"x")
}

func TestATenantWhoLeavesIsErased(t *testing.T) {
	f := newFixture(t)
	keys := func() []string { return f.redis.Client.Keys(t.Context(), "*").Val() }
	f.expect(http.StatusOK, "PUT /tenants/acme2", `{"plan": "free"}`)
	f.expect(http.StatusOK, "GET "+f.create("/tenants/acme2/projects", named), "")
	others := slices.DeleteFunc(keys(), func(key string) bool { return !strings.Contains(key, "acme2") })
	project := f.create(projects, named)
	f.expect(http.StatusOK, "GET "+project, "")
	f.create(annsKeys, "")
	f.create(files, "12345")

	f.redis.SetDown(true)
	f.expect(http.StatusServiceUnavailable, "DELETE /tenants/acme", "")
	f.redis.SetDown(false)
	f.expect(http.StatusNoContent, "DELETE /tenants/acme", "")

	assert.ElementsMatch(t, others, keys())
	assert.Equal(t, []int{1, 1, 0, 0}, []int{f.rows("projects"), f.rows("audit_log"), f.rows("api_keys"), f.rows("files")})
	f.expect(http.StatusNotFound, "GET "+project, "")
	f.expect(http.StatusNotFound, "POST "+projects, named)
	f.setPlan("free")
	f.fill(projects, named, 3)
}

func TestUsageShowsWhatExists(t *testing.T) {
	f := newFixture(t)
	f.create(projects, named)
	f.create(annsKeys, "")
	f.create(files, "12345")
	assert.JSONEq(t, `{
		"projects": {"used": 1, "max": 3}, "files": {"used": 1, "max": 10}, "storage_bytes": {"used": 5, "max": 2097152},
		"exports": {"used": 0, "max": 5}
	}`, f.expect(http.StatusOK, "GET /tenants/acme/usage", ""))

	f.setPlan("enterprise")
	assert.Contains(t, f.expect(http.StatusOK, "GET /tenants/acme/users/ann/usage", ""), `"keys_per_user":{"used":1,"max":null}`)
}

func TestUnknownTenantIsNotFoundUntilItSignsUp(t *testing.T) {
	f := newFixture(t)
	creates := []string{"POST /tenants/new/projects", "PUT /tenants/new/projects/a", "POST /tenants/new/files", "POST /tenants/new/users/ann/keys"}
	for _, request := range append(creates, "GET /tenants/new/usage") {
		assert.Contains(t, f.expect(http.StatusNotFound, request, named), `no tenant \"new\"`)
	}
	f.expect(http.StatusOK, "PUT /tenants/new", `{"plan": "free"}`)
	for _, request := range creates {
		f.expect(http.StatusCreated, request, named)
	}
}

func TestBadInputIsNamedAndCostsNothing(t *testing.T) {
	f := newFixture(t)
	for _, tc := range []struct{ request, body, cause string }{
		{"POST " + projects, ``, "JSON"},
		{"POST " + projects, `{"name": 1}`, "JSON"},
		{"POST " + projects, `{"name": "a", "more": "b"}`, "JSON"},
		{"POST " + projects, "{\"name\": \"\xff\"}", "JSON"},
		{"POST " + projects, `{"title": "a"}`, "The name"},
		{"POST " + projects, `{"name": "a\u0000"}`, "The name"},
		{"POST /tenants/%FF/projects", named, "The tenant"},
		{"POST /tenants/acme/users/%00/keys", "", "The user"},
		{"PUT " + projects + "/" + strings.Repeat("x", maxNameLength+1), named, "The id"},
		{"PUT /tenants/acme", `{"plan": "gold"}`, "no plan"},
	} {
		assert.Contains(t, f.expect(http.StatusBadRequest, tc.request, tc.body), tc.cause)
	}
	f.expect(http.StatusRequestEntityTooLarge, "POST "+projects, strings.Repeat(" ", maxJSONLength)+named)
	f.fill(projects, `{"name": "'); DROP TABLE projects; --"}`, 3)
}
