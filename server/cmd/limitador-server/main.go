// Command limitador-server is a rate-limit server that takes the place of Limitador's.
// See docs/limitador.md, or run it with --help.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/rediscaps/rediscaps/server/internal/limitador"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(limitador.Main(ctx, os.Args[1:], os.Getenv, os.Stdout, os.Stderr))
}
