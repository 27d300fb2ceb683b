package rediscaps_test

import (
	"fmt"
	"testing"

	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// hideInfo makes a server whose scripts cannot read INFO, as on some managed services.
func hideInfo(t *testing.T) *server {
	if redisBinary() != "" {
		s := ownServer(t)
		require.NoError(t, s.admin.Do(t.Context(), "ACL", "SETUSER", "default", "-info").Err())
		return s
	}
	s := newServer(t)
	s.mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, _ ...string) bool {
		if command == "INFO" {
			peer.WriteError("ERR This Redis command is not allowed from script")
		}
		return command == "INFO"
	})
	return s
}

func TestEachLimiterSaysOnceThatScriptsCannotReadInfo(t *testing.T) {
	t.Parallel()
	s := shopOn(hideInfo(t), projects(5))
	for round := range 2 {
		p := s.start()
		assert.Equal(t, 10, granted(t, together(10, func(i int) error { return p.create(rediscaps.For(fmt.Sprint(round, "-", i))) })))
		s.flush()
		p.mustCreate(acme, 1)

		notices := p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK)
		require.Len(t, notices, 1)
		require.ErrorContains(t, notices[0].Err, "INFO")
		assert.Equal(t, rediscaps.StoreCount, notices[0].Store)
		assert.EqualValues(t, "shop", notices[0].Counter.Key.Namespace)
		assert.Empty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))
	}
	s.start(unobserved).mustCreate(rediscaps.For("unobserved"), 1)
}

func TestThereIsNoNoticeOnMiniredisOrWhereInfoWorks(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(1), hourly(5)).start()
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
	require.NoError(t, p.Refresh(t.Context(), acme))
	assert.Empty(t, p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK))
}

func TestALimiterSaysOnceThatTheServerMayEvictCounters(t *testing.T) {
	t.Parallel()
	server := ownServer(t)
	require.NoError(t, server.admin.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
	require.NoError(t, server.admin.ConfigSet(t.Context(), "maxmemory-policy", "volatile-lru").Err())
	p := shopOn(server, hourly(100)).start()
	p.mustCreate(acme, 1)
	eventually(t, "the notice", func() bool { return len(p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK)) > 0 })
	p.mustCreate(acme, 20)

	notices := p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK)
	require.Len(t, notices, 1)
	require.ErrorContains(t, notices[0].Err, "volatile-lru")
	assert.Equal(t, rediscaps.StoreCount, notices[0].Store)
}
