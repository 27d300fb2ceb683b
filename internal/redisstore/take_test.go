package redisstore_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// The script hides the errors of its short path, so a broken one would only be slow.
func TestAUsualGrantTakesTheShortPathOfTheScript(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	for name, option := range map[string]func(*rediscaps.CountConfig){
		"observed":       func(*rediscaps.CountConfig) {},
		"unobserved":     rig.Unobserved,
		"with a MaxFunc": s.WithPlans,
	} {
		p, req := s.Start(option), rediscaps.For(name)
		s.SetPlan(name, 5)
		p.MustCreate(req, 1)

		var (
			reply []int64
			err   error
		)
		p.Once("reserve", func(send func() error) error {
			reply, err = s.Admin.Do(t.Context(), p.Sent["reserve"]...).Int64Slice()
			return send()
		})
		p.MustReserve(req)
		require.NoError(t, err, name)
		assert.EqualValues(t, 1, reply[0], name)
		assert.EqualValues(t, 1, p.CounterOf(req, "projects").Reserved, "%s: the replay took nothing", name)
	}
}
