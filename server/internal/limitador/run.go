package limitador

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime/debug"
	"sync"

	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/serve"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

// Main is the command. It serves until ctx ends, and returns the exit status: 2 for a
// mistake in the arguments, and 1 for any other failure. It sets the default logger.
func Main(ctx context.Context, args []string, getenv func(string) string, stdout, stderr io.Writer) int {
	o, err := parseOptions(args, getenv)
	switch help, asked := errors.AsType[helpRequest](err); {
	case asked:
		_, err = io.WriteString(stdout, string(help))
	case err != nil:
		_, _ = fmt.Fprintf(stderr, "limitador-server: %v\nTry --help.\n", err)
		return 2
	case o.version:
		_, err = fmt.Fprintln(stdout, "limitador-server (rediscaps)", version())
	case o.validate:
		err = validate(ctx, o, stdout)
	default:
		err = run(ctx, o, stderr)
	}
	if err != nil {
		_, _ = fmt.Fprintf(stderr, "limitador-server: %v\n", err)
		return 1
	}
	return 0
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "(unknown)"
}

func validate(ctx context.Context, o *options, stdout io.Writer) error {
	file := limitsFile(o.limitsFile, func(_ context.Context, all []*limits.Limit) error {
		data, err := limits.Format(all)
		if err == nil {
			_, err = stdout.Write(data)
		}
		return err
	})
	return file.load(ctx, file.read())
}

func limitsFile(path string, apply func(context.Context, []*limits.Limit) error) *watchedFile {
	return &watchedFile{path: path, apply: func(ctx context.Context, data []byte) error {
		all, err := limits.Parse(data)
		if err != nil {
			return err
		}
		return apply(ctx, all)
	}}
}

func run(ctx context.Context, o *options, stderr io.Writer) error {
	slog.SetDefault(newLogger(stderr, o.structuredLogs, o.logLevel))
	storage.LogRedisTo(slog.Default())
	startup := newLogger(stderr, o.structuredLogs, slog.LevelInfo) // These few lines show at any level.
	for _, line := range o.ignored {
		startup.Warn(line)
	}
	a, err := listen(ctx, o)
	if err != nil {
		return err
	}
	startup.Info("serving", "http", a.server.HTTPAddr(), "grpc", a.server.GRPCAddr(), "storage", o.storage.kind)
	return a.run(ctx)
}

func newLogger(w io.Writer, structured bool, level slog.Level) *slog.Logger {
	if structured {
		return slog.New(slog.NewJSONHandler(w, &slog.HandlerOptions{Level: level}))
	}
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: level}))
}

// app is a server that has its store, its limits and its ports.
type app struct {
	server         *serve.Server
	status         *reloadStatus
	limits, labels *watchedFile // labels may be nil
}

func listen(ctx context.Context, o *options) (_ *app, err error) {
	store, err := o.storage.open(ctx)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, store.Close(ctx))
		}
	}()
	s := newService(o, store)
	a := &app{status: newReloadStatus(), limits: limitsFile(o.limitsFile, s.setLimits)}
	if err := a.limits.load(ctx, a.limits.read()); err != nil {
		return nil, err
	}
	if o.labelsFile != "" {
		a.labels = &watchedFile{path: o.labelsFile, apply: s.metrics.setCustomLabels}
		if err := a.labels.load(ctx, a.labels.read()); err != nil {
			return nil, err
		}
	}
	a.server, err = serve.Listen(serve.Config{
		HTTPAddr: o.httpAddr, HTTP: s.httpHandler(a.status), GRPCAddr: o.grpcAddr, GRPC: s.grpcServer(), Drain: store.Close,
	})
	return a, err
}

func (a *app) run(ctx context.Context) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	watching.Go(func() { a.limits.watch(ctx, a.status.reloaded) })
	if a.labels != nil {
		watching.Go(func() { a.labels.watch(ctx, func(error) {}) })
	}
	return a.server.Run(ctx)
}
