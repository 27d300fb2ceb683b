package redisproc

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// MasterName is the name under which the Sentinels know the primary.
const MasterName = "primary"

const sentinelConfig = `sentinel monitor %[1]s 127.0.0.1 %[2]s %[3]d
sentinel down-after-milliseconds %[1]s 1500
sentinel failover-timeout %[1]s 3000
`

// Sentinel is a primary and a replica, watched by Sentinels that notice a failure after 1.5 s.
type Sentinel struct {
	Primary, Replica *Server // as started; a failover does not swap them
	Sentinels        []*Server

	started []*Server
}

// StartSentinel starts the deployment and waits until it could fail over.
// The args go to the primary and the replica.
func StartSentinel(binary string, sentinels int, args ...string) (*Sentinel, error) {
	if sentinels < 1 {
		return nil, fmt.Errorf("redisproc: %d sentinels watch nothing", sentinels)
	}
	d := &Sentinel{}
	if err := d.form(binary, sentinels, args); err != nil {
		d.Stop()
		return nil, err
	}
	return d, nil
}

func (d *Sentinel) form(binary string, sentinels int, args []string) (err error) {
	if d.Primary, err = d.own(Start(binary, args...)); err != nil {
		return err
	}
	follow := slices.Concat(args, []string{"--replicaof", "127.0.0.1", d.Primary.Port()})
	if d.Replica, err = d.own(Start(binary, follow...)); err != nil {
		return err
	}
	// A Sentinel looks for replicas at once, and then only every 10 s.
	if err := d.Replica.AwaitSync(); err != nil {
		return err
	}
	config := fmt.Sprintf(sentinelConfig, MasterName, d.Primary.Port(), sentinels/2+1)
	for range sentinels {
		s, err := d.own(start(binary, config, []string{"--sentinel"}))
		if err != nil {
			return err
		}
		d.Sentinels = append(d.Sentinels, s)
	}
	for _, s := range d.Sentinels {
		if err := child.Await(startTimeout, func() error { return s.seesDeployment(sentinels) }); err != nil {
			return fmt.Errorf("redisproc: %w", err)
		}
	}
	return nil
}

func (d *Sentinel) own(s *Server, err error) (*Server, error) {
	if err == nil {
		d.started = append(d.started, s)
	}
	return s, err
}

func (s *Server) seesDeployment(sentinels int) error {
	pairs, err := s.Do("SENTINEL", "MASTER", MasterName).StringSlice()
	if err != nil {
		return err
	}
	for field, want := range map[string]int{"num-slaves": 1, "num-other-sentinels": sentinels - 1} {
		if i := slices.Index(pairs, field); i < 0 || pairs[i+1] != strconv.Itoa(want) {
			return fmt.Errorf("sentinel %s: %s is not %d in %q", s.Addr, field, want, pairs)
		}
	}
	return nil
}

// Addrs returns the addresses of the Sentinels.
func (d *Sentinel) Addrs() []string { return addrs(d.Sentinels) }

// Stop stops every process.
func (d *Sentinel) Stop() { stopAll(d.started) }
