package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/redis/go-redis/v9"
)

var (
	// ErrDown means that Redis is out of reach, silent, or unable to do any work.
	ErrDown = errors.New("redis is down")

	// ErrBusy means that a call was given up although Redis may be well: the
	// queue was full, the reply was slow, or the process was overloaded.
	ErrBusy = errors.New("the call could not wait for redis")

	// ErrSlotMoving means that a Cluster refused a command for several keys, because
	// their slot is on its way to another node. The command has not run.
	ErrSlotMoving = errors.New("redis is moving the slot of these keys")

	errQueueFull = fmt.Errorf("%w: %d calls are already waiting", ErrBusy, MaxQueue)
	errSlowReply = fmt.Errorf("%w: it answers others, but not this call in %d times the timeout", ErrBusy, slowWait)

	// Mistakes in the setup that look like an outage to the client.
	errServerLacksTLS = errors.New("the client has a TLSConfig, but redis does not use TLS on this port")
	errClientLacksTLS = errors.New("redis uses TLS on this port, but the client has no TLSConfig")

	// errHandshakeCut is all that a server at maxclients can tell a client over TLS.
	errHandshakeCut = errors.New("the connection was closed during its handshake")

	// errSendAlone tells Do to send its call again, in a batch of its own.
	errSendAlone = errors.New("the call must be sent alone")
)

// fault is what an error from go-redis says about Redis.
type fault int

const (
	// faultNone is no error.
	faultNone fault = iota

	// faultOther is every error that is not listed below. It is never an outage,
	// so that no caller quietly works around a mistake for ever.
	faultOther

	// faultRefusal is a reply by which the server says that it cannot work now.
	faultRefusal

	// faultUnreachable is a failure to open a new connection.
	faultUnreachable

	// faultBroken is the loss of one connection, which a healthy server can cause.
	faultBroken

	// faultTimeout is a wait in go-redis that ran out. The cause may be the
	// server, the client's pool or this process.
	faultTimeout
)

// hiddenCause is how Envoy's reply to an UNLINK begins, whatever went wrong upstream.
const hiddenCause = "finished with "

var (
	// refusals are how the replies of an outage begin. The last three are Envoy's.
	refusals = []string{
		"LOADING ", "READONLY ", "CLUSTERDOWN ", "NOREPLICAS ", "MASTERDOWN ", "OOM ", "MISCONF ", "BUSY ",
		"upstream failure", "no upstream host", hiddenCause,
	}

	// lastingRefusals are those that a probe gets too, so a breaker can tell
	// when they end.
	lastingRefusals = refusals[:4]

	// rejections are how a server that works turns a new connection away. The second
	// is protected mode.
	rejections = []string{"max number of clients", "DENIED "}

	// noServer are go-redis's errors for a key whose server it knows to have
	// failed. Not all of its versions export them.
	noServer = []string{"cluster topology contains a node that is not online", "all ring shards are down"}

	// localDialErrors are failures to connect whose cause is on this machine.
	localDialErrors = []error{
		syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM, syscall.EADDRNOTAVAIL, syscall.EADDRINUSE,
		syscall.EACCES, syscall.EAGAIN,
	}

	brokenConnection = []error{io.EOF, io.ErrUnexpectedEOF, io.ErrClosedPipe, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE}
	ranOutOfTime     = []error{context.DeadlineExceeded, context.Canceled, redis.ErrPoolTimeout, redis.ErrPoolExhausted}
)

func (l *Link) faultOf(err error) fault {
	if err == nil {
		return faultNone
	}
	var (
		is         = func(target error) bool { return errors.Is(err, target) }
		op, isOp   = errors.AsType[*net.OpError](err)
		dns, isDNS = errors.AsType[*net.DNSError](err)
		_, badAddr = errors.AsType[*net.AddrError](err)
	)
	switch {
	case repliesWith(err, refusals):
		return faultRefusal
	case isOp && op.Op == "dial" && is(syscall.EAGAIN) && !strings.HasPrefix(op.Net, "tcp"):
		return faultUnreachable // The backlog of a Unix socket is full.
	case isReply(err), badAddr, slices.ContainsFunc(localDialErrors, is):
		return faultOther
	case isTimeout(err), slices.ContainsFunc(ranOutOfTime, is):
		return faultTimeout
	case isDNS && dns.IsNotFound && !l.reached.Load():
		// A name that has worked goes away with its container. Any other may be a typo.
		return faultOther
	case isOp && op.Op == "dial", isDNS, is(syscall.ECONNREFUSED), knownToHaveFailed(err):
		return faultUnreachable
	case isOp && (op.Op == "read" || op.Op == "write"), slices.ContainsFunc(brokenConnection, is):
		return faultBroken
	}
	return faultOther
}

// explain turns an error from go-redis into one for a caller. Only an error
// that proves an outage by itself becomes an ErrDown.
func (l *Link) explain(err error) error {
	switch l.faultOf(err) {
	case faultNone:
		return nil
	case faultRefusal, faultUnreachable:
		return down(err)
	case faultBroken:
		return fmt.Errorf("the connection to redis broke: %w", err)
	case faultTimeout:
		return fmt.Errorf("%w: %w", ErrBusy, err)
	case faultOther:
	}
	switch {
	case errors.Is(err, redis.Nil) && strings.Contains(err.Error(), "sentinel"):
		// go-redis calls such sentinels unreachable, and its Nil would read as a cache miss.
		return errors.New("the sentinels know no master by the client's MasterName")
	case isReply(err) && strings.Contains(err.Error(), "cluster support disabled"):
		return fmt.Errorf("redis is not a cluster, so it needs a Client and not a ClusterClient: %w", err)
	case l.plainClient && redis.HasErrorPrefix(err, "MOVED"):
		return fmt.Errorf("redis is a cluster, which needs a ClusterClient: %w", err)
	case IsSlotMoving(err):
		return fmt.Errorf("%w: %w", ErrSlotMoving, err)
	case isReply(err):
		return fmt.Errorf("redis refused the command: %w", err)
	}
	return fmt.Errorf("the redis client failed: %w", err)
}

// ElementError turns an error among a reply's elements, where Envoy reports a lost
// upstream to an MGET, into one for a caller. It matches [ErrDown] for an outage.
func ElementError(element error) error {
	if repliesWith(element, refusals) {
		return down(element)
	}
	return fmt.Errorf("redis refused the command: %w", element)
}

func down(cause error) error { return fmt.Errorf("%w: %w", ErrDown, cause) }

func knownToHaveFailed(err error) bool {
	return err != nil && slices.ContainsFunc(noServer, func(text string) bool { return strings.Contains(err.Error(), text) })
}

func isTimeout(err error) bool {
	network, ok := errors.AsType[net.Error](err)
	return ok && network.Timeout()
}

// isReply reports whether err came from a server.
func isReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// outcomeUnknown reports whether a command that failed with err may have run.
// Envoy also says "upstream failure" when it has stopped waiting for the reply.
func outcomeUnknown(err error) bool {
	return !isReply(err) || repliesWith(err, []string{"upstream failure", hiddenCause})
}

// repliesWith reports whether err is a reply that begins with one of the codes.
func repliesWith(err error, codes []string) bool {
	reply, ok := errors.AsType[redis.Error](err)
	if !ok {
		return false
	}
	text := strings.TrimPrefix(reply.Error(), "ERR ")
	if strings.Contains(text, "command while the cluster is down") {
		// Under cluster-allow-reads-when-down a script starts, and fails with no code.
		text = "CLUSTERDOWN"
	} else if strings.HasPrefix(text, "Error running script") {
		// Redis 6.2 puts the script's name and line before the error of a command.
		_, text, _ = strings.Cut(text, ": -")
	}
	return slices.ContainsFunc(codes, func(code string) bool { return strings.HasPrefix(text+" ", code) })
}

// turnsAway reports whether err is how a server that works refuses a new connection.
func turnsAway(err error) bool {
	return repliesWith(err, rejections) || isTLSAlert(err) || errors.Is(err, errServerLacksTLS) || errors.Is(err, errClientLacksTLS)
}

// isTLSAlert reports whether the server has said why it ends a TLS connection.
func isTLSAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}

// isRedirect reports whether err is a Cluster's reply for keys that have moved,
// or are moving, to another node. The command has not run.
func isRedirect(err error) bool {
	return repliesWith(err, []string{"TRYAGAIN ", "MOVED ", "ASK "})
}

// IsSlotMoving reports whether a Cluster refused a command for several keys
// because their slot is on its way to another node.
func IsSlotMoving(err error) bool { return repliesWith(err, []string{"TRYAGAIN "}) }
