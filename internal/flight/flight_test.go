package flight_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/flight"
)

func slowly(result int) func() int {
	return func() int {
		time.Sleep(time.Second)
		return result
	}
}

func results(t *testing.T, runs ...*flight.Run[int]) (all []int) {
	for _, run := range runs {
		result, err := run.Wait(t.Context())
		require.NoError(t, err)
		all = append(all, result)
	}
	return all
}

func TestCallersJoinTheCurrentRunOrTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g flight.Group[string, int]
		start := time.Now()
		assert.Equal(t, []int{1, 1, 3, 3, 5}, results(t,
			g.Join("a", slowly(1)), g.Join("a", slowly(2)),
			g.JoinNext("a", slowly(3)), g.JoinNext("a", slowly(4)), g.JoinNext("b", slowly(5))))
		assert.Equal(t, 2*time.Second, time.Since(start), "one run at a time for each key")
		assert.Nil(t, g.Current("a"))
	})
}

func TestAForgottenRunKeepsOnlyItsCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g flight.Group[string, int]
		a, b := g.Join("a", slowly(1)), g.Join("b", slowly(2))
		g.Forget("a")
		g.ForgetFunc(func(key string) bool { return key == "b" })
		assert.Equal(t, []int{1, 2, 3, 4}, results(t, a, b, g.Join("a", slowly(3)), g.Join("b", slowly(4))))
	})
}

func TestFinishKeepsTheDeadlineButGivesAGrace(t *testing.T) {
	errLate := errors.New("late")
	for deadline, wait := range map[time.Duration]time.Duration{
		-time.Second: 50 * time.Millisecond, time.Millisecond: 50 * time.Millisecond, time.Second: time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), deadline)
			defer cancel()
			start, finished := time.Now(), make(chan error)
			require.ErrorIs(t, flight.Finish(ctx, errLate, func(ctx context.Context) error {
				time.Sleep(time.Minute)
				finished <- ctx.Err()
				return nil
			}), errLate)
			assert.Equal(t, wait, time.Since(start))
			require.NoError(t, <-finished, "the work goes on")
		})
	}
}
