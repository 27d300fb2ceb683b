package rig

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// StartSelf starts this program again with args, and returns its standard input and output.
// The caller closes output.
func StartSelf(ctx context.Context, args ...string) (_ *child.Process, input io.WriteCloser, output *os.File, _ error) {
	cmd, err := Self(ctx, args...)
	if err != nil {
		return nil, nil, nil, err
	}
	if input, err = cmd.StdinPipe(); err != nil {
		return nil, nil, nil, err
	}
	// StdoutPipe would be closed when the process ends, with its last output unread.
	output, childOutput, err := os.Pipe()
	if err != nil {
		return nil, nil, nil, err
	}
	cmd.Stdout = childOutput
	proc, err := child.Start(cmd)
	if err := errors.Join(err, childOutput.Close()); err != nil {
		return nil, nil, nil, errors.Join(err, output.Close())
	}
	return proc, input, output, nil
}
