package limitador

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const (
	inMemory      = "memory"
	onDisk        = "disk"
	onRedis       = "redis"
	onRedisCached = "redis_cached"
	distributed   = "distributed"
)

var storageKinds = []string{inMemory, onDisk, onRedis, onRedisCached, distributed}

// storageOptions are the end of the command line.
type storageOptions struct {
	kind              string
	location          string // a path or a URL
	prefetch, timeout time.Duration
}

// parseStorage takes the storage's name and what follows it, or nothing.
func (o *options) parseStorage(args []string, getenv func(string) string) error {
	s := &o.storage
	switch {
	case len(args) > 0:
		s.kind, args = args[0], args[1:]
	case getenv("REDIS_URL") == "":
		if s.kind = inMemory; getenv("DISK_PATH") != "" {
			o.ignored = append(o.ignored, "$DISK_PATH has no effect unless the storage disk is named")
		}
	case getenv("REDIS_LOCAL_CACHE_ENABLED") == "1":
		s.kind = onRedisCached
	default:
		s.kind = onRedis
	}

	f := newFlagSet("")
	var argument, variable string
	var flushMillis, timeoutMillis uint32
	switch s.kind {
	case inMemory:
		f.ignore("cache", "c", "", "a counter stays until its window ends")
	case onDisk:
		argument, variable = " <PATH>", "DISK_PATH"
		f.ignore("optimize", "", "DISK_OPTIMIZE", "the file has one format")
	case onRedis:
		argument, variable = " <URL>", "REDIS_URL"
	case onRedisCached:
		argument, variable = " <URL>", "REDIS_URL"
		f.Uint32Var(&flushMillis, "flush-period", 1000, "how long a block is drawn from, in `milliseconds`")
		f.variable("flush-period", "REDIS_LOCAL_CACHE_FLUSHING_PERIOD_MS")
		f.Uint32Var(&timeoutMillis, "response-timeout", 350, "how long Redis may be silent, in `milliseconds`")
		f.ignore("batch-size", "", "REDIS_LOCAL_CACHE_BATCH_SIZE", "blocks are sized by demand")
		f.ignore("max-cached", "", "", "only busy counters have blocks")
	case distributed:
		return errors.New("the storage distributed is not supported: use redis or redis_cached for several replicas")
	default:
		return errors.New("after the limits file must come an option, memory, disk, redis or redis_cached")
	}
	f.usage = fmt.Sprintf("Usage: limitador-server [OPTIONS] <LIMITS_FILE> %s%s\n\n", s.kind, argument)
	if err := f.parse(args); errors.As(err, new(helpRequest)) {
		return err
	} else if err != nil {
		return fmt.Errorf("%s: %w (the server's options go before the storage)", s.kind, err)
	}
	ignored, err := f.finish(getenv)
	if err != nil {
		return err
	}
	o.ignored = append(o.ignored, ignored...)
	s.prefetch, s.timeout = time.Duration(flushMillis)*time.Millisecond, time.Duration(timeoutMillis)*time.Millisecond

	if args = f.Args(); variable != "" {
		if s.location = getenv(variable); len(args) > 0 {
			s.location, args = args[0], args[1:]
		}
		if s.location == "" {
			return fmt.Errorf("%s needs a%s, as an argument or in $%s", s.kind, argument, variable)
		}
	}
	if len(args) > 0 {
		return fmt.Errorf("%s has too many arguments", s.kind)
	}
	return nil
}

func (s storageOptions) open(ctx context.Context) (*storage.Store, error) {
	switch s.kind {
	case inMemory:
		return storage.Memory(), nil
	case onDisk:
		// Limitador's path is a directory, and is often a volume's mount point.
		if err := os.MkdirAll(s.location, 0o700); err != nil {
			return nil, err
		}
		return storage.Disk(filepath.Join(s.location, "limitador.db"))
	}
	return storage.Redis(ctx, s.location)
}
