package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps"
)

func TestAppliesReportsAMissingAttribute(t *testing.T) {
	_, err := onlyIf(projects(5), rediscaps.NotEquals("user", "ann")).Applies(acme)
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
	assert.ErrorContains(t, err, `limit "projects" needs the attribute "user"`)
}

func TestFailOpenOnASizeLimitGetsAdviceThatFits(t *testing.T) {
	limit := uploadLimit(5)
	limit.FailOpen = true
	_, err := rediscaps.NewSizeLimiter(newServer(t).dial(), rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}})
	assert.ErrorContains(t, err, "a CountLimiter")
}
