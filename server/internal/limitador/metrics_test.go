package limitador

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/server/internal/storage"
)

var ownMetric = regexp.MustCompile(`(?m)^(authorized_|limited_|limitador_|datastore_).*$`)

func TestMetricsCountDecisionsAndHits(t *testing.T) {
	t.Parallel()
	s := start(t, shop, "-l")
	s.post("/check_and_report", 3, annPosts)
	s.post("/check_and_report", 3, annPosts)
	s.post("/check", 1, annPosts)
	s.post("/report", 1, annPosts)
	s.ask("shop", 10)
	s.ask("shop", 100)
	s.kuadrant("CheckRateLimit", byAnn(`"hits_addend": 9`))
	s.kuadrant("Reserve", byAnn(`"amount": 1`))
	s.kuadrant("Report", byAnn(`"hits_addend": 20`))
	s.kuadrant("Commit", byAnn(`"actual_amount": 40`))
	s.ask("a\"\nb", 1)
	assert.ElementsMatch(t, []string{
		`authorized_calls{limitador_namespace="shop"} 4`,
		`authorized_hits{limitador_namespace="shop"} 73`,
		`limited_calls{limit_name="posts",limitador_namespace="shop"} 1`,
		`limited_calls{limit_name="",limitador_namespace="shop"} 1`,
		`authorized_calls{limitador_namespace="a\"\nb"} 1`,
		`authorized_hits{limitador_namespace="a\"\nb"} 1`,
		`limitador_up 1`,
		`datastore_partitioned 0`,
	}, ownMetric.FindAllString(s.get("/metrics").body, -1))
}

func TestCustomLabelsComeFromTheRequestAndAreReloaded(t *testing.T) {
	t.Parallel()
	labels := writeTemp(t, "who: descriptors[0].user\nfails: descriptors[0].none")
	s := start(t, shop, "-L", labels, "--metric-labels-default", "descriptors[1]")
	s.ask("shop", 1, "user=ann", "auth.plan=pro who=else limitador_namespace=x __name__=y")
	s.ask("shop", 1, "")
	page := s.get("/metrics").body
	assert.Contains(t, page, `authorized_calls{auth_plan="pro",limitador_namespace="shop",who="ann"} 1`)
	assert.Contains(t, page, `authorized_calls{limitador_namespace="shop"} 1`)

	require.NoError(t, os.WriteFile(labels, []byte("user: descriptors[0].user"), 0o600))
	eventually(t, func() bool {
		s.ask("shop", 1, "user=ann")
		return strings.Contains(s.get("/metrics").body, `user="ann"`)
	})
}

func TestClientsCannotMakeUnboundedSeries(t *testing.T) {
	t.Parallel()
	m := newMetrics(new(options), storage.Memory(), func(namespace string) bool { return namespace == "shop" })
	for i := range maxSeries + 100 {
		m.decided(&call{namespace: strconv.Itoa(i)}, nil, 1)
	}
	m.decided(&call{namespace: "shop"}, nil, 1)
	assert.Len(t, m.series, maxSeries+2)
	assert.EqualValues(t, 100, m.series[labels{}].authorizedCalls.Load())
	assert.EqualValues(t, 1, m.series[labels{namespace: "shop"}].authorizedCalls.Load())
}
