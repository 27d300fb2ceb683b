package main

import (
	"context"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

var everything = regexp.MustCompile("")

func TestEveryTargetNamesContendersThatExist(t *testing.T) {
	_, err := planTargets(everything, everything)
	require.NoError(t, err)
}

func TestATargetRunsEachOfItsContendersOnceAndOursFirst(t *testing.T) {
	plan, err := planTargets(regexp.MustCompile("^main-hot$|^do-hot$"), everything)
	require.NoError(t, err)
	require.Len(t, plan, 1)
	assert.Equal(t, hotTenant, plan[0].load)
	var names []string
	for _, c := range plan[0].contenders {
		names = append(names, c.name)
	}
	assert.Equal(t, []string{nameDo, observed(nameDo), nameUlule, nameRueidis}, names)

	_, err = planTargets(regexp.MustCompile("none such"), everything)
	assert.ErrorContains(t, err, "no target matches")
}

func TestARatioIsJudgedWithAndWithoutAnObserver(t *testing.T) {
	r := results{nameDo: {{perSecond: 199}}, observed(nameDo): {{perSecond: 180}}, nameUlule: {{perSecond: 100}}}
	assert.Equal(t, []string{"1.990x", "2x, missed", "1.800x", "1.8x, met"}, target{"", hotTenant, nameDo, nameUlule, 2, costOnRedis}.row(r)[3:])
	assert.Equal(t, []string{"1.990x", "", "1.800x", ""}, reported("", hotTenant, nameDo, nameUlule).row(r)[3:])
}

func TestAFloodIsVoidIfARequestIsGranted(t *testing.T) {
	op, err := flooded(openNothing)(t.Context(), &env{pool: 1, tenants: []string{"acme"}})
	require.NoError(t, err)
	assert.ErrorContains(t, op(t.Context(), 0), "granted past the limit")
}

func TestARunIsVoidWithNoEventsOrWithAFallback(t *testing.T) {
	var events eventCounter
	observe := events.observer()
	require.ErrorContains(t, events.check(), "never called")
	observe(t.Context(), rediscaps.Event{Outcome: rediscaps.OutcomeGranted})
	require.NoError(t, events.check())
	observe(t.Context(), rediscaps.Event{Outcome: rediscaps.OutcomeFallback, Err: context.DeadlineExceeded})
	require.ErrorIs(t, events.check(), context.DeadlineExceeded)
}
