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
	plan, err := planTargets(regexp.MustCompile("^do-hot$"), everything)
	require.NoError(t, err)
	require.Len(t, plan, 1)
	assert.Equal(t, hotTenant, plan[0].load)
	var names []string
	for _, c := range plan[0].contenders {
		names = append(names, c.name)
	}
	assert.Equal(t, []string{nameDo, nameRedisRate, nameUlule, nameRueidis}, names)

	_, err = planTargets(regexp.MustCompile("none such"), everything)
	assert.ErrorContains(t, err, "no target matches")
}

func TestVerdicts(t *testing.T) {
	both := target{atLeast: 2, aim: 3}
	assert.Equal(t, "missed", both.verdict(1.99))
	assert.Equal(t, "met", both.verdict(2))
	assert.Equal(t, "aim met", both.verdict(3))
	assert.Equal(t, "met", target{atLeast: 2}.verdict(9))
	assert.Empty(t, target{}.verdict(9))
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
