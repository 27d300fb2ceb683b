package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// The keys of the stored format.
const (
	counterKeys = "rc1:{*}:c:*"
	entryKeys   = "rc1:{*}:e:*"
)

// shard is a primary and its replica, if it has one, in their first roles.
type shard struct{ primary, replica *redisproc.Server }

func (s shard) counters() ([]string, error) { return s.primary.Do("KEYS", counterKeys).StringSlice() }

// deployment is a running Redis of any shape.
type deployment struct {
	reach     worker.Redis
	shards    []shard
	sentinels []*redisproc.Server
	stop      func()
}

type deployer func() (*deployment, error)

func standalone(args ...string) deployer {
	return func() (*deployment, error) {
		server, err := redisproc.Start(rig.RedisBinary(), args...)
		if err != nil {
			return nil, err
		}
		return &deployment{reach: worker.Redis{Addrs: []string{server.Addr}}, shards: []shard{{primary: server}}, stop: server.Stop}, nil
	}
}

// restricted gives the workers a user without INFO, as hosted services often do.
func restricted() (*deployment, error) {
	const user, password = "app", "test"
	d, err := standalone("--user", user, "on", ">"+password, "~*", "+@all", "-@dangerous")()
	if err == nil {
		d.reach.Username, d.reach.Password = user, password
	}
	return d, err
}

func sentinel() (*deployment, error) {
	s, err := redisproc.StartSentinel(rig.RedisBinary(), 3)
	if err != nil {
		return nil, err
	}
	return &deployment{
		reach:  worker.Redis{Addrs: s.Addrs(), MasterName: redisproc.MasterName},
		shards: []shard{{s.Primary, s.Replica}}, sentinels: s.Sentinels, stop: s.Stop,
	}, nil
}

func cluster(args ...string) deployer {
	const primaries = 3
	return func() (*deployment, error) {
		c, err := redisproc.StartCluster(rig.RedisBinary(), primaries, 1, args...)
		if err != nil {
			return nil, err
		}
		d := &deployment{reach: worker.Redis{Addrs: c.Addrs()}, stop: c.Stop}
		for i, primary := range c.Servers[:primaries] {
			d.shards = append(d.shards, shard{primary, c.Servers[primaries+i]})
		}
		return d, nil
	}
}

// server is the only primary of a deployment that has one.
func (d *deployment) server() *redisproc.Server { return d.shards[0].primary }

// counters returns what Redis holds, to explain a breach. Servers that are gone add nothing.
func (d *deployment) counters() string {
	var dump strings.Builder
	for _, s := range d.shards {
		keys, _ := s.counters()
		slices.Sort(keys)
		for _, key := range keys {
			fmt.Fprintf(&dump, "\n%s %q", key, s.primary.Do("HGETALL", key).Val())
		}
	}
	return dump.String()
}

// busiest returns the shard with the most tenants, and those tenants.
func (d *deployment) busiest() (victim shard, tenants []history.Tenant, err error) {
	for _, s := range d.shards {
		keys, err := s.counters()
		if err != nil {
			return shard{}, nil, err
		}
		var held []history.Tenant
		for tenant := range history.Tenants {
			if slices.ContainsFunc(keys, func(key string) bool { return strings.Contains(key, tenant.Name()) }) {
				held = append(held, tenant)
			}
		}
		if len(held) > len(tenants) {
			victim, tenants = s, held
		}
	}
	return victim, tenants, nil
}
