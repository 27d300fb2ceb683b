package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// alertWait is how long a failed write waits for the TLS alert that explains it.
const alertWait = 50 * time.Millisecond

// direct reaches a client's server on a new connection, past its pool and its hooks.
type direct struct {
	link     *Link
	options  *redis.Options
	distance *distance

	// checkTLS has a server that should use TLS tried without it too. One that does
	// use it logs that attempt, so it is only for a server that is not known to work.
	checkTLS bool
}

// run returns ask's error, or the reason why the server turned the connection
// away. It returns when ctx ends, and ask may go on after that.
func (d direct) run(ctx context.Context, ask func(context.Context, redis.Cmdable) error) error {
	start := time.Now()
	asked := make(chan error, 1)
	go func() { asked <- d.connectAndAsk(ctx, start, ask) }()

	// A server without TLS may leave the handshake hanging, so this cannot wait for it.
	var lacksTLS chan bool
	if d.checkTLS && d.options.TLSConfig != nil && hasDefaultDialer(d.options) {
		lacksTLS = make(chan bool, 1)
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		go func(result chan<- bool) { result <- d.answersWithoutTLS(ctx, start) }(lacksTLS)
	}

	var err error
	for asked != nil || lacksTLS != nil {
		select {
		case err = <-asked:
			if _, garbled := errors.AsType[tls.RecordHeaderError](err); !garbled && !errors.Is(err, errHandshakeCut) {
				return err
			}
			asked = nil
		case yes := <-lacksTLS:
			if yes {
				return errServerLacksTLS
			}
			lacksTLS = nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return err
}

func (d direct) connectAndAsk(ctx context.Context, start time.Time, ask func(context.Context, redis.Cmdable) error) error {
	options, first := d.options, !d.distance.dialing.Swap(true)
	dialed, err := options.Dialer(ctx, options.Network, options.Addr)
	if err == nil {
		d.distance.noteDial(time.Since(start))
	}
	if first {
		d.distance.dialed.Store(true)
	}
	if d.link.faultOf(err) == faultBroken {
		return fmt.Errorf("%w: %w", errHandshakeCut, err)
	} else if err != nil {
		return err
	}
	conn := &probeConn{Conn: dialed, onRead: func() { d.distance.noteProgress(time.Since(start)) }}
	defer func() { _ = conn.Close() }()
	asking, cancel := d.link.withGrace(ctx)
	defer cancel()
	defer context.AfterFunc(asking, func() { _ = conn.Close() })() // Nothing else ends a read.

	client := redis.NewClient(&redis.Options{
		Addr:   options.Addr,
		Dialer: func(context.Context, string, string) (net.Conn, error) { return conn, nil },

		Username:                     options.Username,
		Password:                     options.Password,
		CredentialsProvider:          options.CredentialsProvider,
		CredentialsProviderContext:   options.CredentialsProviderContext,
		StreamingCredentialsProvider: options.StreamingCredentialsProvider,
		OnConnect:                    options.OnConnect,
		DB:                           options.DB,

		Protocol: 2, DisableIdentity: true, PoolSize: 1, MaxRetries: -1, ReadTimeout: -1, WriteTimeout: -1,
	})
	defer func() { _ = client.Close() }()
	err = ask(asking, client)

	_, usesTLS := dialed.(*tls.Conn)
	if rejection := conn.rejection.Load(); rejection != nil {
		return *rejection
	}
	if !usesTLS && !conn.spokeRedis.Load() && d.link.faultOf(err) == faultBroken && d.answersWithTLS(ctx) {
		return errClientLacksTLS
	}
	return err
}

// hasDefaultDialer reports whether options.Addr is really where the client connects.
// A Dialer of the user's may go elsewhere, or through a tunnel.
func hasDefaultDialer(options *redis.Options) bool {
	name := runtime.FuncForPC(reflect.ValueOf(options.Dialer).Pointer()).Name()
	return strings.Contains(name, "go-redis") && strings.Contains(name, "NewDialer")
}

// answersWithoutTLS reports whether the server replies in plain text. It sends no credentials.
func (d direct) answersWithoutTLS(ctx context.Context, start time.Time) bool {
	ctx, cancel := context.WithTimeout(ctx, slowWait*d.link.timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, d.options.Network, d.options.Addr)
	if err != nil {
		return false
	}
	d.distance.noteDial(time.Since(start)) // A dial with TLS shows nothing for several round trips.
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	reply := make([]byte, 1)
	if _, err = conn.Write([]byte("*1\r\n$4\r\nPING\r\n")); err == nil {
		_, err = conn.Read(reply)
	}
	return err == nil && (reply[0] == '+' || reply[0] == '-')
}

// answersWithTLS reports whether the server takes part in a TLS handshake.
func (d direct) answersWithTLS(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, d.link.timeout)
	defer cancel()
	conn, err := d.options.Dialer(ctx, d.options.Network, d.options.Addr)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	host, _, _ := net.SplitHostPort(d.options.Addr)
	// Any certificate is an answer, and loading the system's roots can outlast the timeout.
	err = tls.Client(conn, &tls.Config{ServerName: cmp.Or(host, "localhost"), RootCAs: x509.NewCertPool()}).HandshakeContext(ctx)
	_, hasCertificate := errors.AsType[*tls.CertificateVerificationError](err)
	return hasCertificate || isTLSAlert(err)
}

// probeConn keeps the reason that a server gives when it turns a connection away.
// go-redis takes such a reply for that of a server without HELLO, goes on, and
// reports only the broken connection.
type probeConn struct {
	net.Conn
	onRead func()

	started    atomic.Bool
	spokeRedis atomic.Bool
	rejection  atomic.Pointer[error]
}

func (c *probeConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	reason := err
	if n > 0 {
		c.onRead()
		if !c.started.Swap(true) {
			c.spokeRedis.Store(data[0] >= ' ') // A TLS record begins with a control character.
			line, _, _ := strings.Cut(string(data[:n]), "\r\n")
			reason = errorReply(strings.TrimPrefix(line, "-"))
		}
	}
	if turnsAway(reason) {
		c.rejection.Store(&reason)
	}
	return n, err
}

// Write reads after a failure. Under TLS 1.3 a server refuses a client's certificate
// after the dial has succeeded, and its reset can come before the first write.
func (c *probeConn) Write(data []byte) (int, error) {
	n, err := c.Conn.Write(data)
	if err != nil && c.SetReadDeadline(time.Now().Add(alertWait)) == nil {
		_, _ = c.Read(make([]byte, 256))
	}
	return n, err
}

// errorReply is a [redis.Error].
type errorReply string

func (e errorReply) Error() string { return string(e) }
func (errorReply) RedisError()     {}

// distance is how long a new connection to a server takes to get an answer, as
// direct probes show it. It is next to nothing for a server that is near, also if
// that hangs, since a probe's time counts only up to its last sign of life.
type distance struct {
	// These are about the first dial. Later ones skip the search for a Sentinel.
	dialing, dialed atomic.Bool

	fastest  atomic.Int64 // of all dials
	progress atomic.Int64 // the furthest that a probe has come in the current silence
}

func (d *distance) get() time.Duration {
	return time.Duration(max(d.fastest.Load(), d.progress.Load()))
}

func (d *distance) noteProgress(after time.Duration) {
	if int64(after) > d.progress.Load() {
		d.progress.Store(int64(after))
	}
}

func (d *distance) forgetProgress() { d.progress.Store(0) }

func (d *distance) noteDial(after time.Duration) {
	d.noteProgress(after)
	if fastest := d.fastest.Load(); fastest == 0 || int64(after) < fastest {
		d.fastest.Store(int64(after))
	}
}
