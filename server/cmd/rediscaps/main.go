// Command rediscaps serves a file of limits to programs in any language, and
// lets an operator read and change what tenants have. See docs/server.md.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/rediscaps/rediscaps/server/internal/storage"
)

func main() {
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	storage.LogRedisTo(slog.Default())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(run(ctx, os.Args[1:], os.Getenv, os.Stdout, os.Stderr))
}

// app is what the commands share.
type app struct {
	getenv func(string) string
	out    io.Writer
	server string
	json   bool
}

// run returns the exit status: 1 for a failure, and 2 for a bad command line.
func run(ctx context.Context, args []string, getenv func(string) string, stdout, stderr io.Writer) int {
	a, began := &app{getenv: getenv, out: stdout}, false
	root := &cobra.Command{
		Use:   "rediscaps",
		Short: "Enforce the plans of a multi-tenant service, from any language",
		Example: `  rediscaps serve limits.yaml
  curl localhost:8080/v1/spend -d '{"namespace": "shop", "tenant": "acme"}'
  rediscaps usage shop acme`,
		SilenceErrors: true, SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := a.readVariables(cmd.Flags())
			began = err == nil
			return err
		},
	}
	root.Flags().Bool("json", false, "") // Or in front of a command, it would take that for its value.
	root.Flags().Lookup("json").Hidden = true
	root.AddCommand(a.serveCommand())
	for _, cmd := range []*cobra.Command{
		a.checkCommand(), a.usageCommand(), a.topCommand(), a.planCommand(), a.maxCommand(), a.creditCommand(), a.resetCommand(), a.purgeCommand(),
	} {
		cmd.Flags().StringVar(&a.server, "server", "http://"+defaultListen, "the server's `URL`; its token is read from $"+adminTokenVariable)
		cmd.Flags().BoolVar(&a.json, "json", false, "print JSON")
		withVariables(cmd.Flags(), "server", "json")
		root.AddCommand(cmd)
	}
	root.SetArgs(append([]string{}, args...))
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	for line := range strings.Lines(err.Error()) {
		_, _ = fmt.Fprintln(stderr, printable(strings.TrimSuffix(line, "\n")))
	}
	if began {
		return 1
	}
	_, _ = fmt.Fprintf(stderr, "See: %s --help\n", cmd.CommandPath())
	return 2
}

const variableNote = "variable"

// withVariables gives each flag a variable, such as REDISCAPS_GRPC_LISTEN for --grpc-listen.
func withVariables(flags *pflag.FlagSet, names ...string) {
	for _, name := range names {
		flag, variable := flags.Lookup(name), "REDISCAPS_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		flag.Usage += " [$" + variable + "]"
		flag.Annotations = map[string][]string{variableNote: {variable}}
	}
}

// readVariables sets the flags that the command line has left out. They still don't count as changed.
func (a *app) readVariables(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		for _, variable := range flag.Annotations[variableNote] {
			if value := a.getenv(variable); value != "" && !flag.Changed && flag.Value.Set(value) != nil {
				err = fmt.Errorf("%s is %q, which is not a %s", variable, value, flag.Value.Type())
			}
		}
	})
	return err
}

// takes accepts any of the given numbers of arguments.
func takes(counts ...int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if slices.Contains(counts, len(args)) {
			return nil
		}
		return usageError(cmd)
	}
}

func usageError(cmd *cobra.Command) error { return fmt.Errorf("usage: rediscaps %s", cmd.Use) }
