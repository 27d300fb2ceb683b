package link_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// stub is a hook that answers in place of a server, each command with its keys.
// It needs no network, so it works on synctest's clock.
type stub struct {
	// before runs for each round trip, and can delay or fail it. It gets the first
	// command's name and the keys of all. For a new connection, the name is "dial".
	before func(name string, keys []any) error
}

var errNoNetwork = errors.New("the stub has no network")

func newStub(t testing.TB) (*redis.Client, *stub) {
	s := &stub{before: func(string, []any) error { return nil }}
	client := redis.NewClient(&redis.Options{Dialer: func(context.Context, string, string) (net.Conn, error) {
		if err := s.before("dial", nil); err != nil {
			return nil, err
		}
		return nil, errNoNetwork
	}})
	client.AddHook(s)
	t.Cleanup(func() { _ = client.Close() })
	return client, s
}

func (s *stub) DialHook(next redis.DialHook) redis.DialHook { return next }

func (s *stub) ProcessHook(redis.ProcessHook) redis.ProcessHook {
	return func(_ context.Context, cmd redis.Cmder) error { return s.answer(cmd) }
}

func (s *stub) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(_ context.Context, cmds []redis.Cmder) error { return s.answer(cmds...) }
}

func (s *stub) answer(cmds ...redis.Cmder) error {
	var keys []any
	for _, cmd := range cmds {
		keys = append(keys, keysOf(cmd)...)
	}
	if err := s.before(cmds[0].Name(), keys); err != nil {
		return err
	}
	for _, cmd := range cmds {
		if cmd, ok := cmd.(*redis.Cmd); ok {
			cmd.SetVal(keysOf(cmd))
		}
	}
	return nil
}

func keysOf(cmd redis.Cmder) []any {
	if strings.HasPrefix(cmd.Name(), "eval") {
		return cmd.Args()[3:]
	}
	return cmd.Args()[1:]
}

// BenchmarkDo measures the link's own cost for one call.
func BenchmarkDo(b *testing.B) {
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprint(callers, " callers for each core"), func(b *testing.B) {
			client, _ := newStub(b)
			l := link.New(client, time.Minute)
			b.ReportAllocs()
			b.SetParallelism(callers)
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if err := say(b.Context(), l, "key"); err != nil {
						b.Error(err)
					}
				}
			})
		})
	}
}
