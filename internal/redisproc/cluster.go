package redisproc

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// Slots is the number of hash slots in a Cluster.
const Slots = 16384

// Cluster is a Redis Cluster whose slots are spread evenly, in order, over its primaries.
type Cluster struct {
	// Servers holds the first primaries, then the replicas: Servers[i] follows Servers[i%primaries].
	Servers []*Server
}

// StartCluster starts a Cluster and waits until every node knows all others and serves.
// The args go to every node. A failure is noticed after 2 s unless they say otherwise.
func StartCluster(binary string, primaries, replicasEach int, args ...string) (*Cluster, error) {
	if primaries < 1 || replicasEach < 0 {
		return nil, fmt.Errorf("redisproc: no cluster has %d primaries with %d replicas each", primaries, replicasEach)
	}
	args = slices.Concat([]string{
		"--cluster-enabled", "yes",
		"--cluster-node-timeout", "2000",
		"--repl-ping-replica-period", "1", // CLUSTER SLOTS hides a replica until it has received something
	}, args)
	c := &Cluster{}
	for range primaries * (1 + replicasEach) {
		s, err := Start(binary, args...)
		if err != nil {
			c.Stop()
			return nil, err
		}
		c.Servers = append(c.Servers, s)
	}
	if err := c.form(primaries); err != nil {
		c.Stop()
		return nil, fmt.Errorf("redisproc: forming a cluster: %w", err)
	}
	return c, nil
}

func (c *Cluster) form(primaries int) error {
	for i, s := range c.Servers {
		// Distinct epochs spare the nodes a round of collisions.
		commands := [][]any{{"CLUSTER", "SET-CONFIG-EPOCH", i + 1}}
		if i < primaries {
			add := []any{"CLUSTER", "ADDSLOTS"}
			for slot := i * Slots / primaries; slot < (i+1)*Slots/primaries; slot++ {
				add = append(add, slot)
			}
			commands = append(commands, add)
		}
		// Meeting every node is quicker than gossip.
		for _, other := range c.Servers[:i] {
			commands = append(commands, []any{"CLUSTER", "MEET", "127.0.0.1", other.Port()})
		}
		for _, command := range commands {
			if err := s.Do(command...).Err(); err != nil {
				return err
			}
		}
	}
	for i, replica := range c.Servers[primaries:] {
		id, err := c.Servers[i%primaries].Do("CLUSTER", "MYID").Text()
		if err != nil {
			return err
		}
		if err := child.Await(startTimeout, func() error { return replica.Do("CLUSTER", "REPLICATE", id).Err() }); err != nil {
			return err
		}
	}
	for _, replica := range c.Servers[primaries:] {
		if err := replica.AwaitSync(); err != nil {
			return err
		}
	}
	for _, s := range c.Servers {
		if err := child.Await(startTimeout, func() error { return s.seesCluster(len(c.Servers) - primaries) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) seesCluster(replicas int) error {
	info, err := s.fields("CLUSTER", "INFO")
	if err != nil {
		return err
	}
	nodes, err := s.Do("CLUSTER", "NODES").Text()
	if err != nil {
		return err
	}
	if info["cluster_state"] != "ok" || strings.Count(nodes, "slave") != replicas {
		return fmt.Errorf("%s is in state %s and sees:\n%s", s.Addr, info["cluster_state"], nodes)
	}
	return nil
}

// Addrs returns the address of every node.
func (c *Cluster) Addrs() []string { return addrs(c.Servers) }

// Stop stops every node.
func (c *Cluster) Stop() { stopAll(c.Servers) }
