package main

// The rounds in which charges have IDs, and are retried until they are answered.

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/once"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// idRound kills processes, loses replies and freezes Redis. With losses it also flushes Redis, and has a SpentFunc.
type idRound struct {
	name   string
	deploy deployer
	losses bool
	long   bool // left out by -short
}

// A freeze must start no failover, which could lose writes.
var idRounds = []idRound{
	{name: "ids-cluster", deploy: cluster("--cluster-replica-no-failover", "yes")},
	{name: "ids-sentinel", deploy: patientSentinel},
	{name: "ids-standalone", deploy: standalone()},
	{name: "ids-losses-standalone", deploy: standalone(), losses: true},
	{name: "ids-losses-sentinel", deploy: patientSentinel, losses: true, long: true},
	{name: "ids-losses-cluster", deploy: cluster("--cluster-replica-no-failover", "yes"), losses: true, long: true},
}

func patientSentinel() (*deployment, error) {
	d, err := sentinel()
	if err != nil {
		return nil, err
	}
	for _, s := range d.sentinels {
		if err := command(s, "SENTINEL", "SET", redisproc.MasterName, "down-after-milliseconds", patience.Milliseconds())(); err != nil {
			d.stop()
			return nil, err
		}
	}
	return d, nil
}

func (s *suite) runIDRounds(ctx context.Context, rounds []idRound) {
	cycles := 4
	if s.short {
		cycles = 1
	}
	results, errs := make([]once.Result, len(rounds)), make([]error, len(rounds))
	var lanes errgroup.Group
	lanes.SetLimit(s.parallel)
	for i, round := range rounds {
		lanes.Go(func() error {
			results[i], errs[i] = round.run(ctx, cycles)
			return nil
		})
	}
	if _ = lanes.Wait(); ctx.Err() != nil {
		return
	}
	markdown.Heading("Charges with IDs", "round", "IDs", "jobs resumed", "duplicates", "unavailable", "cut off by a kill",
		"replies lost", "clients' sum", "Used is off by", "verdict")
	for i, r := range results {
		row := []string{rounds[i].name}
		for _, n := range []int64{r.Charges, r.Resumed, r.Duplicates, r.Unavailable, r.CutOff, r.LostReplies, r.Sum, r.Off} {
			row = append(row, strconv.FormatInt(n, 10))
		}
		markdown.Row(append(row, s.verdict(rounds[i].name, errs[i]))...)
	}
}

func (round idRound) run(ctx context.Context, cycles int) (once.Result, error) {
	d, err := round.deploy()
	if err != nil {
		return once.Result{}, err
	}
	defer d.stop()
	cfg := once.Config{Addrs: d.reach.Addrs, MasterName: d.reach.MasterName}
	if round.losses {
		server, err := postgres.Start(ctx)
		if err != nil {
			return once.Result{}, err
		}
		defer server.Stop()
		if err := createTables(ctx, server); err != nil {
			return once.Result{}, err
		}
		cfg.Postgres = server.Addr
	}
	return once.Run(ctx, cfg, func(r *once.Round) (err error) {
		for cycle := 0; cycle < cycles && err == nil; cycle++ {
			err = round.cycle(ctx, r, d.shards[cycle%len(d.shards)].primary, d)
		}
		return err
	})
}

func createTables(ctx context.Context, server *postgres.Server) error {
	if err := server.Up(ctx); err != nil {
		return err
	}
	db, err := truth.Open(ctx, server.Addr)
	if err != nil {
		return err
	}
	defer db.Close()
	return db.Reset(ctx, nil)
}

// cycle freezes one server for longer than a lease, and kills processes before, during and after that.
func (round idRound) cycle(ctx context.Context, r *once.Round, victim *redisproc.Server, d *deployment) error {
	kill := func() error { return r.KillOne(ctx) }
	flush := func() (err error) {
		for _, s := range d.shards {
			if round.losses {
				err = errors.Join(err, command(s.primary, "FLUSHALL")())
			}
		}
		return err
	}
	// A fixed pause would let a slow machine through with no load.
	charges := func() error {
		want := r.SoFar().Charges + 150
		return await(func() error {
			if got := r.SoFar().Charges; got < want {
				return fmt.Errorf("service stopped after %d charges", got)
			}
			return nil
		})
	}
	return inOrder(
		charges, kill, charges, flush, kill, charges,
		victim.Freeze, pause(history.Timeout+moment), kill, pause(once.Lease-history.Timeout), victim.Thaw,
		charges, kill, flush, charges, kill,
	)
}
