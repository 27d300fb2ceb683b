package main

// Faults in what a running Redis holds.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

func flushAll(_ context.Context, t *trial) error {
	return t.repeatedly(moment, func() error { return t.lose(command(t.server(), "FLUSHALL")) })
}

func flushScripts(_ context.Context, t *trial) error {
	return t.repeatedly(moment/6, command(t.server(), "SCRIPT", "FLUSH"))
}

func flushWithoutInfo(ctx context.Context, t *trial) error {
	if err := flushAll(ctx, t); err != nil {
		return err
	}
	denied, err := t.server().Do("ACL", "LOG").Result()
	if !strings.Contains(strings.ToLower(fmt.Sprint(denied)), "object info") {
		return errors.Join(errors.New("INFO was never denied"), err)
	}
	return nil
}

// evict keeps writing large values to a server that is nearly full and drops keys at random.
func evict(ctx context.Context, t *trial) error {
	const headroom, fillerSize = 8 << 20, 512 << 10
	server := t.server()
	info, err := server.Info()
	if err != nil {
		return err
	}
	used, err := strconv.Atoi(info["used_memory"])
	if err != nil {
		return err
	}
	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer func() { _ = client.Close() }()
	events := client.Subscribe(ctx, "__keyevent@0__:evicted")
	defer func() { _ = events.Close() }()
	evicted := events.Channel(redis.WithChannelSize(10_000))

	filler := strings.Repeat("x", fillerSize)
	write := func() error { return client.Set(ctx, strconv.Itoa(rand.Int()), filler, 0).Err() }
	counterEvicted := func() error {
		for range len(evicted) {
			if isCounter, _ := path.Match(counterKeys, (<-evicted).Payload); isCounter {
				return nil
			}
		}
		return errors.Join(errors.New("no counter was evicted"), write())
	}
	return t.lose(
		configure(server, "notify-keyspace-events", "Ee"),
		configure(server, "maxmemory-policy", "allkeys-random"),
		configure(server, "maxmemory", used+headroom),
		func() error { return t.repeatedly(15*time.Millisecond, write) },
		func() error { return await(counterEvicted) },
		configure(server, "maxmemory", 0),
	)
}

const (
	// makeList leaves no TTL either, so nothing but the library can mend the key.
	makeList = `redis.call('DEL', KEYS[1]) return redis.call('RPUSH', KEYS[1], 'junk')`

	// garbleField spoils any one field. It writes no plausible number, which nothing could tell from the truth.
	garbleField = `local fields = redis.call('HKEYS', KEYS[1])
		local field = fields[1 + ARGV[1] % #fields]
		if ARGV[2] == '' then return redis.call('HDEL', KEYS[1], field) end
		return redis.call('HSET', KEYS[1], field, ARGV[2])`
)

func changeTypes(_ context.Context, t *trial) error {
	toList := func(key string) []any { return []any{"EVAL", makeList, 1, key} }
	return t.repeatedly(t.length/2, func() error { return t.spoil(toList, toList) })
}

func garble(_ context.Context, t *trial) error {
	const entryHeader = 17 // bytes; damage further in could leave a value that still decodes
	junk := []string{"", "junk", "-7", "1.5", "nan", "1 2 3", "\x00\xff"}
	pick := func() string { return junk[rand.N(len(junk))] }
	return t.repeatedly(moment/2, func() error {
		return t.spoil(
			func(key string) []any { return []any{"EVAL", garbleField, 1, key, rand.N(1 << 20), pick()} },
			func(key string) []any { return []any{"SETRANGE", key, rand.N(entryHeader + 1), "\xff" + pick()} },
		)
	})
}

// spoil runs one command on each counter and another on each cache entry.
func (t *trial) spoil(onCounter, onEntry func(key string) []any) error {
	var steps []func() error
	for pattern, spoiler := range map[string]func(string) []any{counterKeys: onCounter, entryKeys: onEntry} {
		var keys []string
		if err := await(func() (err error) {
			if keys, err = t.server().Do("KEYS", pattern).StringSlice(); err == nil && len(keys) == 0 {
				return errors.New("no key matches " + pattern)
			}
			return err
		}); err != nil {
			return err
		}
		for _, key := range keys {
			steps = append(steps, command(t.server(), spoiler(key)...))
		}
	}
	return t.lose(steps...)
}
