// Package serve runs a command's HTTP and gRPC servers, within bounds, and stops them gracefully.
package serve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
)

const (
	// MaxBody is the most bytes in an HTTP body or a gRPC message. Reading
	// more of a body gives an [http.MaxBytesError].
	MaxBody = 2 << 20

	maxHeader      = 64 << 10
	maxConnections = 10_000 // for each port; further ones wait
	maxStreams     = 4096   // for each gRPC connection; further ones wait
	headerTimeout  = 10 * time.Second
	readTimeout    = 30 * time.Second
	writeTimeout   = 2 * time.Minute
	idleTimeout    = 2 * time.Minute

	// defaultGrace and drainTimeout together fit in the 30 s that Kubernetes gives.
	defaultGrace = 20 * time.Second
	drainTimeout = 5 * time.Second
)

// Config says what to serve.
type Config struct {
	HTTPAddr string
	HTTP     http.Handler

	// GRPC, if set, is from [NewGRPC].
	GRPCAddr string
	GRPC     *grpc.Server

	// Grace is how long the requests in flight may go on after a stop. The default is 20 s.
	Grace time.Duration

	// Drain, if set, is called when the requests have ended, such as a store's Close.
	Drain func(context.Context) error
}

// Server has its ports, and answers once Run is called.
type Server struct {
	cfg        Config
	http, grpc net.Listener
}

// NewGRPC returns a gRPC server with this package's bounds, and then the given options.
func NewGRPC(options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append([]grpc.ServerOption{
		grpc.MaxRecvMsgSize(MaxBody),
		grpc.MaxHeaderListSize(maxHeader),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(headerTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: idleTimeout}),
		// The default hangs up on a proxy that pings more often than every 5 minutes.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		// A new goroutine for each call would have to grow its stack each time.
		grpc.NumStreamWorkers(uint32(64 * runtime.GOMAXPROCS(0))), //nolint:gosec // a small number
	}, options...)...)
}

// Listen takes both ports, or neither.
func Listen(cfg Config) (_ *Server, err error) {
	s := &Server{cfg: cfg}
	if s.http, err = net.Listen("tcp", cfg.HTTPAddr); err != nil {
		return nil, fmt.Errorf("cannot serve HTTP: %w", err)
	}
	if cfg.GRPC != nil {
		if s.grpc, err = net.Listen("tcp", cfg.GRPCAddr); err != nil {
			return nil, errors.Join(fmt.Errorf("cannot serve gRPC: %w", err), s.http.Close())
		}
	}
	return s, nil
}

// HTTPAddr returns the address that was bound.
func (s *Server) HTTPAddr() string { return s.http.Addr().String() }

// GRPCAddr returns the address that was bound, or "" if there is no gRPC server.
func (s *Server) GRPCAddr() string {
	if s.grpc == nil {
		return ""
	}
	return s.grpc.Addr().String()
}

// Run serves until ctx ends or a server fails. Then it takes no new requests, lets
// those in flight end, cancels any that outlast the grace, and drains.
func (s *Server) Run(ctx context.Context) error {
	web := &http.Server{
		Handler:           http.MaxBytesHandler(s.cfg.HTTP, MaxBody),
		MaxHeaderBytes:    maxHeader,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       readTimeout,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       idleTimeout,
		ErrorLog:          slog.NewLogLogger(slog.Default().Handler(), slog.LevelWarn),
	}
	failed := make(chan error, 2)
	go func() { failed <- web.Serve(netutil.LimitListener(s.http, maxConnections)) }()
	if s.grpc != nil {
		go func() { failed <- s.cfg.GRPC.Serve(netutil.LimitListener(s.grpc, maxConnections)) }()
	}
	var err error
	select {
	case <-ctx.Done():
	case err = <-failed:
	}

	ctx = context.WithoutCancel(ctx)
	s.stop(ctx, web)
	if s.cfg.Drain != nil {
		ctx, cancel := context.WithTimeout(ctx, drainTimeout)
		defer cancel()
		err = errors.Join(err, s.cfg.Drain(ctx))
	}
	return err
}

func (s *Server) stop(ctx context.Context, web *http.Server) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(s.cfg.Grace, defaultGrace))
	defer cancel()
	var stopping sync.WaitGroup
	stopping.Go(func() {
		if web.Shutdown(ctx) != nil {
			_ = web.Close() // Its error is about the listener, which Shutdown has closed.
		}
	})
	if s.grpc != nil {
		defer context.AfterFunc(ctx, s.cfg.GRPC.Stop)()
		stopping.Go(s.cfg.GRPC.GracefulStop)
	}
	stopping.Wait()
}
