package limitador

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// parse takes a line as a shell would, with the variables first.
func parse(line string) (*options, error) {
	variables, args := map[string]string{}, strings.Fields(line)
	for len(args) > 0 && args[0][0] != '-' && strings.Contains(args[0], "=") {
		name, value, _ := strings.Cut(args[0], "=")
		variables[name], args = value, args[1:]
	}
	return parseOptions(args, func(name string) string { return variables[name] })
}

func TestArgumentsOverrideVariablesAndDefaults(t *testing.T) {
	cached := func(url string, prefetch time.Duration) storageOptions {
		return storageOptions{onRedisCached, url, prefetch, 350 * time.Millisecond}
	}
	for line, change := range map[string]func(*options){
		"f":                    func(*options) {},
		"LIMITS_FILE=f memory": func(*options) {},
		"LIMITS_FILE=g REDIS_URL=u LIMIT_NAME_IN_PROMETHEUS_LABELS=true f memory": func(*options) {},
		"LIMIT_NAME_IN_PROMETHEUS_LABELS=1 f":                                     func(o *options) { o.limitNameInLabels = true },
		"HTTP_API_PORT=1 ENVOY_RLS_PORT=2 ENVOY_RLS_HOST=::1 -P 3 f --http-ip=h":  func(o *options) { o.httpAddr, o.grpcAddr = "h:3", "[::1]:2" },
		"RATE_LIMIT_HEADERS=DRAFT_VERSION_03 f":                                   func(o *options) { o.headers = true },
		"RUST_LOG=h2=warn,limitador=debug f":                                      func(o *options) { o.logLevel = slog.LevelDebug },
		"RUST_LOG=debug -vv f":                                                    func(o *options) { o.logLevel = slog.LevelInfo },
		"REDIS_URL=u f":                                                           func(o *options) { o.storage = storageOptions{kind: onRedis, location: "u"} },
		"DISK_PATH=p f disk":                                                      func(o *options) { o.storage = storageOptions{kind: onDisk, location: "p"} },
		"REDIS_URL=u REDIS_LOCAL_CACHE_ENABLED=1 f":                               func(o *options) { o.storage = cached("u", time.Second) },
		"REDIS_URL=u f redis_cached v --flush-period 50":                          func(o *options) { o.storage = cached("v", 50*time.Millisecond) },
	} {
		want := &options{
			limitsFile: "f", httpAddr: "0.0.0.0:8080", grpcAddr: "0.0.0.0:8081", storage: storageOptions{kind: inMemory},
			maxReservationFraction: 0.5, maxReservationTTL: time.Minute, logLevel: slog.LevelError,
		}
		change(want)
		got, err := parse(line)
		require.NoError(t, err, line)
		assert.Equal(t, want, got, line)
	}
}

func TestSettingsWithNoMeaningAreAcceptedAndNamed(t *testing.T) {
	for line, want := range map[string]string{
		"TRACING_ENDPOINT=e f":            "--tracing-endpoint",
		"f memory -c 10":                  "--cache",
		"f disk --optimize disk p":        "--optimize",
		"f redis_cached u --max-cached 5": "--max-cached",
		"f redis_cached u --batch-size 5": "--batch-size",
		"DISK_PATH=p f":                   "$DISK_PATH",
	} {
		o, err := parse(line)
		require.NoError(t, err, line)
		require.Len(t, o.ignored, 1, line)
		assert.Contains(t, o.ignored[0], want+" has no effect")
	}
}

func TestAMistakeInTheArgumentsIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		"":                               "the limits file is missing",
		"f distributed a b":              "distributed is not supported",
		"f rocks":                        "memory, disk, redis or redis_cached",
		"f redis":                        "redis needs a <URL>",
		"f redis u v":                    "too many arguments",
		"f memory -P 1":                  "options go before the storage",
		"f -P 70000":                     "--http-port",
		"ENVOY_RLS_PORT=x f":             "$ENVOY_RLS_PORT",
		"f -H DRAFT":                     "--rate-limit-headers",
		"f --metric-labels-default 1":    "must give a map",
		"f --max-reservation-fraction 2": "--max-reservation-fraction",
		"f --max-reservation-ttl 0":      "--max-reservation-ttl",
	} {
		_, err := parse(line)
		assert.ErrorContains(t, err, want, line)
	}
}

func TestTheExitStatus(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	good, bad, redis := writeTemp(t, shop), writeTemp(t, "- {}"), miniredis.RunT(t)
	redis.RequireAuth("secret")
	taken := start(t, shop).grpcAddr
	for _, c := range []struct {
		args   []string
		status int
		output string
	}{
		{[]string{"--help"}, 0, "--rls-port"},
		{[]string{good, "redis_cached", "-h"}, 0, "--flush-period"},
		{[]string{"-V"}, 0, "limitador-server"},
		{[]string{good, "--validate"}, 0, "max_value: 100"},
		{[]string{bad, "--validate"}, 1, "line 1: namespace is missing"},
		{[]string{bad}, 1, "line 1: namespace is missing"},
		{[]string{good + ".none"}, 1, "no such file"},
		{[]string{good, "-L", good}, 1, "must map labels"},
		{[]string{good, "redis", "redis://" + redis.Addr()}, 1, "cannot use Redis"},
		{[]string{good, "-p", strings.TrimPrefix(taken, "127.0.0.1:")}, 1, "cannot serve gRPC"},
		{[]string{good, "--none"}, 2, "--none"},
	} {
		var output strings.Builder
		assert.Equal(t, c.status, Main(t.Context(), append(onLoopback, c.args...), noVariables, &output, &output), c.args)
		assert.Contains(t, output.String(), c.output)
	}
}
