package rig

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func AskAdmin(p *Process, method, target string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	p.AdminHandler().ServeHTTP(response, httptest.NewRequest(method, target, nil))
	return response
}

// AdminPage returns the keys on a page, and the cursor of the next.
func AdminPage(t *testing.T, p *Process, target string) (keys []rediscaps.Key, next string) {
	t.Helper()
	response := AskAdmin(p, http.MethodGet, target)
	require.Equal(t, http.StatusOK, response.Code, response.Body.String())
	var page struct {
		Counters []rediscaps.Counter
		Next     string
	}
	require.NoError(t, json.Unmarshal(response.Body.Bytes(), &page))
	for _, c := range page.Counters {
		keys = append(keys, c.Key)
	}
	return keys, page.Next
}

// AssertAdminPages checks that pages of every size add up to want.
func AssertAdminPages(t *testing.T, p *Process, target string, want []rediscaps.Key) {
	t.Helper()
	for size := 1; size <= len(want)+1; size++ {
		cursor := ""
		for from := 0; from < len(want); from += size {
			var keys []rediscaps.Key
			keys, cursor = AdminPage(t, p, fmt.Sprintf("%s&page_size=%d&cursor=%s", target, size, cursor))
			require.Equal(t, want[from:min(from+size, len(want))], keys)
		}
		assert.Empty(t, cursor, "after the last page")
	}
}
