package main

// Running scenarios side by side. A trial mostly waits.

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
)

// queued is a scenario, and once done is closed, how it went.
type queued struct {
	scenario
	done   chan struct{}
	result *result // nil if it could not be carried out
	err    error
}

// runLane runs scenarios in turn until there are none left, or ctx ends.
func runLane(ctx context.Context, queue <-chan *queued, length time.Duration, verbose bool) error {
	db, err := postgres.Start(ctx)
	if err != nil {
		return err
	}
	defer db.Stop()
	for q := range queue {
		t := &trial{scenario: q.scenario, postgres: db, length: length, verbose: verbose}
		r, err := t.run(ctx)
		if ctx.Err() != nil {
			break
		}
		if err == nil {
			q.result, err = r, errors.Join(r.breaches...)
		}
		if err != nil {
			q.err = fmt.Errorf("%w\n%s", err, strings.TrimSpace(t.story+"\n"+q.hint))
		}
		close(q.done)
	}
	return nil
}
