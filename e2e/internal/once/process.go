package once

import (
	"context"
	"encoding/json"
	"errors"
	"net/rpc"
	"os"

	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// process is the parent's handle on a Service.
type process struct {
	child  *child.Process
	client *rpc.Client
	output *os.File
}

func startProcess(ctx context.Context, cfg Config) (*process, error) {
	config, err := json.Marshal(cfg)
	if err != nil {
		return nil, err
	}
	proc, input, output, err := rig.StartSelf(ctx, "-"+Flag, string(config))
	if err != nil {
		return nil, err
	}
	return &process{child: proc, client: rpc.NewClient(pipes{output, input}), output: output}, nil
}

// call returns an error only if the service has.
func (p *process) call(ctx context.Context, c Call) (Answer, error) {
	answer := new(Answer)
	select {
	case <-ctx.Done():
		return Answer{}, context.Cause(ctx)
	case call := <-p.client.Go("Service.Handle", c, answer, nil).Done:
		if _, own := errors.AsType[rpc.ServerError](call.Error); own || call.Error == nil {
			return *answer, call.Error
		}
		return Answer{Outcome: cutOff}, nil
	}
}

// kill returns an error if the process had ended by itself.
func (p *process) kill() (err error) {
	select {
	case <-p.child.Exited():
		err = errors.New("a process has crashed")
	default:
	}
	p.child.Kill()
	_, _ = p.client.Close(), p.output.Close()
	return err
}
