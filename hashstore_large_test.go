package rediscaps_test

import (
	"context"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// argumentLimit fails the test for a command that ElastiCache Serverless refuses.
type argumentLimit struct{ t *testing.T }

func (argumentLimit) DialHook(next redis.DialHook) redis.DialHook { return next }

func (l argumentLimit) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		return next(ctx, cmd)
	}
}

func (l argumentLimit) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		}
		return next(ctx, cmds)
	}
}

func TestTheMostIDsKeepEveryCommandUnder3999Arguments(t *testing.T) {
	t.Parallel()
	p, ctx, ids := startCache(newServer(t)), t.Context(), numberedIDs(rediscaps.MaxIDs)
	p.client.AddHook(argumentLimit{t})
	want := map[string]string{"0": "first", "3899": "ends a command", "3900": "begins one", "99999": "last"}
	for id, value := range want {
		p.mustSet(id, value)
	}
	values, err := p.GetMany(ctx, "acme", ids...)
	require.NoError(t, err)
	assert.Equal(t, want, values)

	require.NoError(t, p.Delete(ctx, "acme", ids...))
	assert.Len(t, p.server.keys(), 1, "only the generation is left")
}
