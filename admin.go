package rediscaps

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"iter"
	"math"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// AdminHandler does no authentication, and shows every tenant's usage: put it
// behind your own, or on a port that only operators reach.
//
// It is read-only, and serves JSON for the last element of the path, so it can
// be mounted under any prefix:
//
//	GET .../limits              {"limits": [...]}
//	GET .../counters?tenant=T   {"counters": [...], "next": "..."}: T's live counters, by name
//	GET .../nearest             the same for all tenants, the fullest first
//
// The last two take page_size, from 1 to 1000 and 100 by default, and cursor,
// the "next" of the page before. The last page has no "next". Each page is a
// whole [CountLimiter.List] or [CountLimiter.ListTenant], so don't poll it fast.
func (l *CountLimiter) AdminHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			(&problem{Type: "about:blank", Status: http.StatusMethodNotAllowed}).write(w)
			return
		}
		var (
			page *counterPage
			err  error
		)
		switch path.Base(r.URL.Path) {
		case "limits":
			writeJSON(w, http.StatusOK, "application/json", map[string][]Limit{"limits": l.Limits()})
			return
		case "counters":
			counters := l.ListTenant(r.Context(), r.URL.Query().Get("tenant"))
			page, err = pageOf(counters, func(Counter) float64 { return 0 }, r.URL.RawQuery, "tenant")
		case "nearest":
			page, err = pageOf(l.List(r.Context()), fullness, r.URL.RawQuery)
		default:
			(&problem{Type: "about:blank", Status: http.StatusNotFound, Detail: "The paths are limits, counters and nearest."}).write(w)
			return
		}
		if err != nil {
			WriteError(w, r, err)
			return
		}
		writeJSON(w, http.StatusOK, "application/json", page)
	})
}

func fullness(c Counter) float64 {
	used := float64(c.Used + c.Reserved)
	switch c.Max {
	case Unlimited:
		return 0
	case 0:
		return math.Max(1, used)
	}
	return used / float64(c.Max)
}

type counterPage struct {
	Counters []Counter `json:"counters"`
	Next     string    `json:"next,omitempty"`
}

// rank is a counter's place in a listing. As a cursor it stays valid while
// counters come and go.
type rank struct {
	Score float64 `json:"score"`
	Key   Key     `json:"key"`
}

func (a rank) compare(b rank) int {
	return cmp.Or(cmp.Compare(b.Score, a.Score), cmp.Compare(a.Key.Tenant, b.Key.Tenant),
		cmp.Compare(a.Key.Limit, b.Key.Limit), cmp.Compare(a.Key.values, b.Key.values))
}

// pageOf picks one page out of counters, keeping no more than that in memory.
// filters are the parameters of the query that the caller has applied.
func pageOf(counters iter.Seq2[Counter, error], score func(Counter) float64, query string, filters ...string) (*counterPage, error) {
	size, after, err := pageParams(query, filters)
	if err != nil {
		return nil, err
	}
	rankOf := func(c Counter) rank { return rank{Score: score(c), Key: c.Key} }
	best := []Counter{}
	for c, err := range counters {
		if err != nil {
			return nil, err
		}
		if after != nil && rankOf(c).compare(*after) <= 0 {
			continue
		}
		at, repeated := slices.BinarySearchFunc(best, rankOf(c), func(c Counter, r rank) int { return rankOf(c).compare(r) })
		if !repeated && at <= size {
			best = slices.Insert(best, at, c)[:min(len(best)+1, size+1)] // One extra shows that there is a next page.
		}
	}
	if len(best) <= size {
		return &counterPage{Counters: best}, nil
	}
	cursor, err := json.Marshal(rankOf(best[size-1]))
	return &counterPage{Counters: best[:size], Next: base64.RawURLEncoding.EncodeToString(cursor)}, err
}

func pageParams(query string, filters []string) (size int, after *rank, err error) {
	params, err := url.ParseQuery(query)
	if err != nil {
		return 0, nil, invalidErrorf("the query is malformed: %v", err)
	}
	// A filter that was ignored would show all tenants to one who asked for one.
	for name := range params {
		if name != "page_size" && name != "cursor" && !slices.Contains(filters, name) {
			return 0, nil, invalidErrorf("this path has no parameter %q", name)
		}
	}
	size = defaultPageSize
	if text := params.Get("page_size"); text != "" {
		if size, err = strconv.Atoi(text); err != nil || size < 1 || size > maxPageSize {
			return 0, nil, invalidErrorf("page_size must be a number from 1 to %d", maxPageSize)
		}
	}
	if text := params.Get("cursor"); text != "" {
		cursor, err := base64.RawURLEncoding.DecodeString(text)
		after = new(rank)
		if err != nil || json.Unmarshal(cursor, after) != nil || after.Key.Limit == "" {
			return 0, nil, invalidErrorf(`cursor is not the "next" of an earlier page`)
		}
	}
	return size, after, nil
}
