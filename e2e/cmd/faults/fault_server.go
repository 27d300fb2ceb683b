package main

// Faults of a single Redis server.

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

func exhaustMemory(_ context.Context, t *trial, hold func() error) error {
	return t.sufferFor(hold, history.Outage{Failure: history.RedisReadOnly}, configure(t.server(), "maxmemory", 1), configure(t.server(), "maxmemory", 0))
}

// makeReadOnly has the server follow a frozen one, so that it keeps its own data.
func makeReadOnly(_ context.Context, t *trial, hold func() error) error {
	silent, err := redisproc.Start(rig.RedisBinary())
	if err != nil {
		return err
	}
	defer silent.Stop()
	if err := silent.Freeze(); err != nil {
		return err
	}
	return t.sufferFor(hold, history.Outage{Failure: history.RedisReadOnly},
		command(t.server(), "REPLICAOF", "127.0.0.1", silent.Port()), command(t.server(), "REPLICAOF", "NO", "ONE"))
}

func freezeRedis(_ context.Context, t *trial, hold func() error) error {
	return t.sufferFor(hold, history.Outage{Failure: history.RedisDown}, freeze(t.server()), t.server().Thaw)
}

func restartEmpty(_ context.Context, t *trial, hold func() error) error {
	return t.sufferFor(hold, history.Outage{Failure: history.RedisDown}, t.kill(t.server()), t.server().Restart)
}

// restartFromSnapshot brings back counters that say the idle tenants, by now full, have nothing.
func restartFromSnapshot(_ context.Context, t *trial, hold func() error) error {
	const saved, lost = "saved", "lost"
	server := t.server()
	return inOrder(
		command(server, "SET", saved, 1),
		t.rollBack(command(server, "SAVE"), command(server, "SET", lost, 1), hold, t.kill(server)),
		func() error { return t.outage(history.Outage{}, server.Restart) },
		has(server, saved, true), has(server, lost, false),
		func() error { return os.Remove(filepath.Join(server.Dir, "dump.rdb")) }, // or the next restart would load it too
	)
}

func restartFromAOF(_ context.Context, t *trial) error {
	const saved = "saved"
	server := t.server()
	return inOrder(
		command(server, "SET", saved, 1),
		func() error {
			return t.suffer(history.Outage{Failure: history.RedisDown}, t.kill(server), server.Restart)
		},
		has(server, saved, true),
	)
}

// kill ends servers, and with them what they knew of the creates in flight.
func (t *trial) kill(servers ...*redisproc.Server) func() error {
	return func() error {
		return t.lose(func() error {
			for _, s := range servers {
				s.Kill()
			}
			return nil
		})
	}
}

// rollBack runs steps during which Redis acknowledges writes that it will lose.
func (t *trial) rollBack(steps ...func() error) func() error {
	return func() error {
		lost, err := span(steps...)
		t.note(func(h *history.History) { h.Rollbacks = append(h.Rollbacks, lost) })
		return err
	}
}

// freeze allows for the signal to arrive.
func freeze(server *redisproc.Server) func() error {
	return func() error { return inOrder(server.Freeze, pause(20*time.Millisecond)) }
}

// has checks that a restart or a failover kept or lost a key, as the fault intends.
func has(server *redisproc.Server, key string, want bool) func() error {
	return func() error {
		keys, err := server.Do("KEYS", key).StringSlice() // unlike EXISTS, it is never redirected
		if err == nil && (len(keys) > 0) != want {
			return errors.New("the fault did not take hold, going by the key " + key)
		}
		return err
	}
}
