package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsfile"
	"github.com/rediscaps/rediscaps/server/internal/api"
	"github.com/rediscaps/rediscaps/server/internal/serve"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const (
	defaultListen = "127.0.0.1:8080"
	defaultData   = "rediscaps.db"

	tokenVariable      = "REDISCAPS_TOKEN"       //nolint:gosec // a name, and no secret
	adminTokenVariable = "REDISCAPS_ADMIN_TOKEN" //nolint:gosec // likewise
)

type serveOptions struct{ file, listen, grpcListen, data, redis, callback string }

const fileHelp = `FILE is YAML or JSON, and may have several namespaces:

  - {namespace: shop, name: requests, max: 60, window: 1m, plans: {pro: 600}}
  - {namespace: ai, name: streams, max: 3, concurrent: true}
  - {namespace: ai, name: monthly, max: 100000, period: month, unit: tokens}`

func (a *app) serveCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve FILE",
		Short: "Serve a file of limits",
		Long: `Serve a file of limits, and follow its changes. GET /openapi.json lists the routes.

` + fileHelp + `

$REDISCAPS_TOKEN guards the decisions, and $REDISCAPS_ADMIN_TOKEN the other routes, as bearer tokens.
Beyond loopback the first is required, and the admin routes are off without the second.`,
		Example: `  rediscaps serve limits.yaml
  curl localhost:8080/v1/spend -d '{"namespace": "shop", "tenant": "acme"}'`,
		Args: takes(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch dataFlag, redisFlag := cmd.Flags().Changed("data"), cmd.Flags().Changed("redis"); {
			case o.redis == "" || redisFlag && !dataFlag:
			case dataFlag && !redisFlag: // A flag goes before a variable.
				o.redis = ""
			case dataFlag || o.data != defaultData:
				return errors.New("give --data or --redis, and not both")
			}
			o.file = args[0]
			return a.serve(cmd.Context(), o)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", defaultListen, "serve HTTP on `HOST:PORT`")
	flags.StringVar(&o.grpcListen, "grpc-listen", "", "also serve Envoy's rate-limit service on `HOST:PORT`")
	flags.StringVar(&o.data, "data", defaultData, "keep the counters and the tenants' records in this `FILE`")
	flags.StringVar(&o.redis, "redis", "", "keep them on the Redis at this `URL` instead, which replicas can share")
	flags.StringVar(&o.callback, "callback", "", "POST {\"key\", \"start\", \"end\"} to this `URL`, which answers {\"count\": n} from your database; a cap needs it")
	withVariables(flags, "listen", "grpc-listen", "data", "redis", "callback")
	return cmd
}

func (a *app) serve(ctx context.Context, o serveOptions) error {
	access, err := a.access(&o)
	if err != nil {
		return err
	}
	if _, err := capsfile.Load(o.file); err != nil { // before a mistake leaves a data file behind
		return err
	}
	var store *storage.Store
	if o.redis != "" {
		store, err = storage.Redis(ctx, o.redis)
	} else {
		store, err = storage.Disk(o.data)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	server, err := listen(ctx, o, api.Config{Store: store, Callback: o.callback, Access: access})
	if err != nil {
		return errors.Join(err, store.Close(ctx))
	}
	where := "http://" + server.HTTPAddr()
	if o.grpcListen != "" {
		where += " and grpc://" + server.GRPCAddr()
	}
	if o.redis != "" {
		o.data = "Redis at " + store.Client().Options().Addr
	}
	_, _ = fmt.Fprintf(a.out, "Serving %s on %s, with its data in %s\n", o.file, where, o.data)
	return server.Run(ctx)
}

func listen(ctx context.Context, o serveOptions, cfg api.Config) (*serve.Server, error) {
	service, err := api.New(ctx, cfg)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, service.StopWaiting)
	err = capsfile.Watch(ctx, o.file, func(limits []rediscaps.Limit) error {
		if err := service.SetLimits(limits); err != nil {
			return err
		}
		slog.InfoContext(ctx, "the limits are loaded", "path", o.file, "limits", len(limits))
		return nil
	})
	if err != nil {
		return nil, err
	}
	servers := serve.Config{HTTPAddr: o.listen, HTTP: service.Handler(), Drain: cfg.Store.Close}
	if o.grpcListen != "" {
		servers.GRPCAddr, servers.GRPC = o.grpcListen, service.GRPC()
	}
	return serve.Listen(servers)
}

// access reads the tokens, and resolves o's addresses, so that what is bound is what was checked.
func (a *app) access(o *serveOptions) (access api.Access, err error) {
	// A secret that was read from a file often ends in a newline, which no header can have.
	access.Token, access.AdminToken = strings.TrimSpace(a.getenv(tokenVariable)), strings.TrimSpace(a.getenv(adminTokenVariable))
	access.Host, _, _ = net.SplitHostPort(o.listen) // resolve reports a bad one.
	if access.Exposed, err = resolve("--listen", &o.listen, access.Token); err == nil && o.grpcListen != "" {
		_, err = resolve("--grpc-listen", &o.grpcListen, access.Token)
	}
	return access, err
}

func resolve(flag string, address *string, token string) (exposed bool, _ error) {
	resolved, err := net.ResolveTCPAddr("tcp", *address)
	if err != nil || *address == "" {
		return false, errors.Join(fmt.Errorf("%s is %q, and must be HOST:PORT, such as %s", flag, *address, defaultListen), err)
	}
	if exposed = !resolved.IP.IsLoopback(); exposed && token == "" {
		return false, fmt.Errorf("%s %s is beyond loopback, so set %s to a secret that clients will send", flag, *address, tokenVariable)
	}
	*address = resolved.String()
	return exposed, nil
}

func (a *app) checkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check FILE",
		Short: "Check a file of limits",
		Long:  "Check a file of limits, with no server. It prints what the limits mean, or the line of a mistake.\n\n" + fileHelp,
		Args:  takes(1),
		RunE: func(_ *cobra.Command, args []string) error {
			limits, err := capsfile.Load(args[0])
			if err != nil {
				return err
			}
			if a.json {
				return printJSON(a.out, map[string][]rediscaps.Limit{"limits": limits})
			}
			return printLimits(a.out, limits)
		},
	}
}
