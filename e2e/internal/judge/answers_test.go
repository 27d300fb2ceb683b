package judge_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
)

func TestAnOutageOfOneWorkerMustSpareTheOthers(t *testing.T) {
	const cutOff, bystander history.Worker = 1, 2
	refusal := func(worker history.Worker, ms int, fallback bool) *history.Create {
		return &history.Create{Call: history.Call{Worker: worker, Span: span(ms, ms+1), Fallback: fallback}, Outcome: history.Refused}
	}
	for name, c := range map[string]struct {
		during *history.Create
		breach string
	}{
		"served, though idle at the instant of the mending": {during: refusal(bystander, 150, false)},
		"fell back too": {during: refusal(bystander, 150, true), breach: "did not concern, 1 of 1 calls"},
		"made no call":  {during: refusal(cutOff, 150, true), breach: "did not concern, no call"},
	} {
		t.Run(name, func(t *testing.T) {
			h := history.History{
				Creates: []*history.Create{c.during},
				Outages: []history.Outage{
					{Span: span(100, 200), Workers: []history.Worker{cutOff}},
					{Span: span(200, 200), Workers: []history.Worker{cutOff}},
				},
			}
			for ms := range 10 {
				h.Creates = append(h.Creates, refusal(bystander, ms, false))
			}
			if err := errors.Join(judge.Outages(&h)...); c.breach == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.breach)
			}
		})
	}
}
