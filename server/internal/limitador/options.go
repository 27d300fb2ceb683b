package limitador

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
)

// options are the command line and the environment.
type options struct {
	limitsFile         string
	httpAddr, grpcAddr string
	storage            storageOptions

	headers, reflection bool

	limitNameInLabels bool
	labelsFile        string
	defaultLabels     *limits.Map

	noReservations         bool
	maxReservationFraction float64
	maxReservationTTL      time.Duration

	logLevel       slog.Level
	structuredLogs bool

	validate, version bool

	// ignored has the settings that were given and have no meaning here.
	ignored []string
}

const usage = `Usage: limitador-server [OPTIONS] <LIMITS_FILE> [STORAGE]

A rate-limit server that takes the place of Limitador's. It has no TLS and no
authentication, and by default it listens on all addresses.

LIMITS_FILE is watched for changes [$LIMITS_FILE]. Options go before the storage.

Storage:
  memory               the default, unless $REDIS_URL is set
  disk <PATH>          in a directory [$DISK_PATH]
  redis <URL>          redis://user:password@host:port, or rediss:// [$REDIS_URL]
  redis_cached <URL>   decides from blocks that it takes from Redis in advance
                       [$REDIS_URL, with $REDIS_LOCAL_CACHE_ENABLED=1]
  Each has a --help of its own.

Options:
`

// helpRequest is the error for --help. Its text is the answer.
type helpRequest string

func (h helpRequest) Error() string { return string(h) }

// flagSet is flags that may each have a variable.
type flagSet struct {
	*pflag.FlagSet
	usage     string
	variables map[string]string // by flag
	ignored   []string
}

func newFlagSet(usage string) *flagSet {
	f := &flagSet{FlagSet: pflag.NewFlagSet("", pflag.ContinueOnError), usage: usage, variables: map[string]string{}}
	f.SortFlags = false
	f.SetOutput(io.Discard)
	return f
}

func (f *flagSet) variable(flag, variable string) {
	f.variables[flag] = variable
	f.Lookup(flag).Usage += " [$" + variable + "]"
}

// ignore adds a flag that is accepted and has no effect. variable may be empty.
func (f *flagSet) ignore(flag, short, variable, why string) {
	f.StringP(flag, short, "", "has no effect: "+why)
	if f.ignored = append(f.ignored, flag); variable != "" {
		f.variable(flag, variable)
	}
}

func (f *flagSet) parse(args []string) error {
	err := f.Parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		return helpRequest(f.usage + f.FlagUsages())
	}
	return err
}

// finish sets the flags that were not given from their variables. It returns a line for each that is ignored.
func (f *flagSet) finish(getenv func(string) string) (ignored []string, _ error) {
	for flag, variable := range f.variables {
		value := getenv(variable)
		if value == "" || f.Changed(flag) {
			continue
		}
		if f.Lookup(flag).Value.Type() == "bool" {
			value = strconv.FormatBool(value == "1")
		}
		if err := f.Set(flag, value); err != nil {
			return nil, fmt.Errorf("$%s: %w", variable, err)
		}
	}
	for _, flag := range f.ignored {
		if f.Changed(flag) {
			ignored = append(ignored, "--"+flag+" "+f.Lookup(flag).Usage)
		}
	}
	return ignored, nil
}

func parseOptions(args []string, getenv func(string) string) (_ *options, err error) {
	o, f := new(options), newFlagSet(usage)
	grpcHost := f.StringP("rls-ip", "b", "0.0.0.0", "the address for gRPC")
	grpcPort := f.Uint16P("rls-port", "p", 8081, "the `port` for gRPC")
	httpHost := f.StringP("http-ip", "B", "0.0.0.0", "the address for HTTP")
	httpPort := f.Uint16P("http-port", "P", 8080, "the `port` for HTTP")
	headers := f.StringP("rate-limit-headers", "H", "NONE", "DRAFT_VERSION_03 makes ShouldRateLimit send X-RateLimit headers")
	f.BoolVarP(&o.limitNameInLabels, "limit-name-in-labels", "l", false, "label limited_calls with the refusing limit's name")
	f.StringVarP(&o.labelsFile, "custom-metric-labels", "L", "", "a YAML `file` that maps metrics' labels to CEL; it is watched")
	defaultLabels := f.String("metric-labels-default", "", "`CEL` that gives a map of labels, such as descriptors[1]")
	f.BoolVar(&o.noReservations, "disable-reservations", false, "answer Reserve and Commit with UNIMPLEMENTED")
	f.Float64Var(&o.maxReservationFraction, "max-reservation-fraction", 0.5, "the most that one Reserve holds, as a part of the smallest maximum")
	ttl := f.String("max-reservation-ttl", "60", "the longest that Reserve holds, in `seconds` or as in 1m30s")
	f.BoolVar(&o.reflection, "grpc-reflection-service", false, "serve gRPC's reflection")
	f.ignore("tracing-endpoint", "", "TRACING_ENDPOINT", "no traces are sent")
	verbosity := f.CountP("verbose", "v", "log warnings; -vv adds information, and -vvv debugging [$RUST_LOG]")
	f.BoolVar(&o.structuredLogs, "structured-logs", false, "log in JSON")
	f.BoolVar(&o.validate, "validate", false, "check the limits, print them and exit")
	f.BoolVarP(&o.version, "version", "V", false, "print the version and exit")
	f.variable("rls-ip", "ENVOY_RLS_HOST")
	f.variable("rls-port", "ENVOY_RLS_PORT")
	f.variable("http-ip", "HTTP_API_HOST")
	f.variable("http-port", "HTTP_API_PORT")
	f.variable("rate-limit-headers", "RATE_LIMIT_HEADERS")
	f.variable("limit-name-in-labels", "LIMIT_NAME_IN_PROMETHEUS_LABELS")

	if o.limitsFile, args, err = parseUpToStorage(f, args); err != nil || o.version {
		return o, err
	}
	if o.ignored, err = f.finish(getenv); err != nil {
		return nil, err
	}
	if err := o.parseStorage(args, getenv); err != nil {
		return nil, err
	}
	if o.limitsFile = cmp.Or(o.limitsFile, getenv("LIMITS_FILE")); o.limitsFile == "" {
		return nil, errors.New("the limits file is missing: give it as an argument, or in $LIMITS_FILE")
	}
	if o.headers = *headers == "DRAFT_VERSION_03"; !o.headers && *headers != "NONE" {
		return nil, fmt.Errorf("--rate-limit-headers is %q, and must be NONE or DRAFT_VERSION_03", *headers)
	}
	if *defaultLabels != "" {
		if o.defaultLabels, err = limits.CompileMap(*defaultLabels); err != nil {
			return nil, fmt.Errorf("--metric-labels-default: %w", err)
		}
	}
	if fraction := o.maxReservationFraction; math.IsNaN(fraction) || fraction <= 0 || fraction > 1 {
		return nil, fmt.Errorf("--max-reservation-fraction is %v, and must be above 0 and at most 1", fraction)
	}
	if o.maxReservationTTL, err = parseTTL(*ttl); err != nil {
		return nil, err
	}
	o.grpcAddr, o.httpAddr = address(*grpcHost, *grpcPort), address(*httpHost, *httpPort)
	o.logLevel = logLevel(*verbosity, getenv("RUST_LOG"))
	return o, nil
}

// parseUpToStorage parses the options on both sides of the file. The rest begins with the storage's name.
func parseUpToStorage(f *flagSet, args []string) (file string, rest []string, _ error) {
	f.SetInterspersed(false)
	for {
		if err := f.parse(args); err != nil {
			return "", nil, err
		}
		if len(args) == 0 || f.NArg() == 0 {
			return file, nil, nil
		} else if file != "" || slices.Contains(storageKinds, f.Arg(0)) {
			return file, f.Args(), nil
		}
		file, args = f.Arg(0), f.Args()[1:]
	}
}

func parseTTL(text string) (time.Duration, error) {
	ttl, err := time.ParseDuration(text)
	if err != nil {
		ttl, err = time.ParseDuration(text + "s")
	}
	if err != nil || ttl < time.Millisecond || ttl > 30*24*time.Hour {
		return 0, fmt.Errorf("--max-reservation-ttl is %q, and must be from 1ms to 30 days", text)
	}
	return ttl, nil
}

func address(host string, port uint16) string {
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

// logLevel goes by the number of -v, or else by the most verbose level that a filter such as "limitador=info" names.
func logLevel(verbosity int, filter string) slog.Level {
	if verbosity == 0 {
		for _, word := range strings.FieldsFunc(strings.ToLower(filter), func(r rune) bool { return r == ',' || r == '=' }) {
			verbosity = max(verbosity, slices.Index([]string{"error", "warn", "info", "debug", "trace"}, word))
		}
	}
	return []slog.Level{slog.LevelError, slog.LevelWarn, slog.LevelInfo, slog.LevelDebug}[min(max(verbosity, 0), 3)]
}
