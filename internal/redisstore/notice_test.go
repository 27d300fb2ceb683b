package redisstore_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestEachLimiterSaysOnceThatScriptsCannotReadInfo(t *testing.T) {
	t.Parallel()
	s := rig.ShopOn(rig.HideInfo(t), rig.Projects(5))
	for round := range 2 {
		p := s.Start()
		assert.Equal(t, 10, rig.Granted(t, rig.Together(10, func(i int) error { return p.Create(rediscaps.For(fmt.Sprint(round, "-", i))) })))
		s.Flush()
		p.MustCreate(rig.Acme, 1)

		notices := p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)
		require.Len(t, notices, 1)
		require.ErrorContains(t, notices[0].Err, "INFO")
		assert.Equal(t, rediscaps.StoreCount, notices[0].Store)
		assert.EqualValues(t, "shop", notices[0].Counter.Key.Namespace)
		assert.Empty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
	}
	s.Start(rig.Unobserved).MustCreate(rediscaps.For("unobserved"), 1)
}

func TestThereIsNoNoticeOnMiniredisOrWhereInfoWorks(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1), rig.Hourly(5)).Start()
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
	require.NoError(t, p.Refresh(t.Context(), rig.Acme))
	assert.Empty(t, p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK))
}

func TestALimiterSaysOnceThatTheServerMayEvictCounters(t *testing.T) {
	t.Parallel()
	server := rig.OwnServer(t)
	require.NoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
	require.NoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory-policy", "volatile-lru").Err())
	p := rig.ShopOn(server, rig.Hourly(100)).Start()
	p.MustCreate(rig.Acme, 1)
	rig.Eventually(t, "the notice", func() bool { return len(p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)) > 0 })
	p.MustCreate(rig.Acme, 20)

	notices := p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)
	require.Len(t, notices, 1)
	require.ErrorContains(t, notices[0].Err, "volatile-lru")
	assert.Equal(t, rediscaps.StoreCount, notices[0].Store)
}
