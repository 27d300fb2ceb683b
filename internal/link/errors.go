package link

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

var (
	// ErrDown means that Redis gave no answer in time, or could not do the work.
	ErrDown = errors.New("redis is down")

	// ErrBusy means that too many calls are already waiting for Redis.
	ErrBusy = errors.New("too many calls are waiting for redis")
)

// misconfigured are the replies that only an operator can cure. They are not
// ErrDown, so that no caller works around them quietly for ever. An error
// raised inside a script loses its type, which leaves the text to go by.
var misconfigured = []string{
	"NOAUTH", "WRONGPASS", "NOPERM", "invalid password", "DENIED", "DB index", "SELECT is not allowed",
	"ACL failure", "The user executing the script", "unknown command",
}

func (l *Link) classify(err error) error {
	if err == nil {
		return nil
	}
	var certificate *tls.CertificateVerificationError
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	switch {
	case isReply(err) && slices.ContainsFunc(misconfigured, says), errors.As(err, &certificate):
		return fmt.Errorf("redis and its client are not set up for each other: %w", err)
	case l.router.cluster == nil && redis.HasErrorPrefix(err, "MOVED"):
		return fmt.Errorf("redis is a cluster, which needs a ClusterClient: %w", err)
	}
	return fmt.Errorf("%w: %w", ErrDown, err)
}

func (l *Link) timedOut() error {
	return fmt.Errorf("%w: no reply in %v", ErrDown, l.timeout)
}

// isReply reports whether err came from a server, which is therefore alive.
func isReply(err error) bool {
	var reply redis.Error
	return errors.As(err, &reply)
}

// unanswered reports whether a command that failed with err may have run.
func unanswered(err error) bool {
	return err != nil && !isReply(err)
}

// serverWide reports whether a reply would be the same for any key.
func serverWide(err error) bool {
	return takesNoWrites(err) || redis.IsMasterDownError(err)
}

// takesNoWrites reports whether a reply is from a server that answers, but is of
// no use for now.
func takesNoWrites(err error) bool {
	return redis.IsLoadingError(err) || redis.IsReadOnlyError(err) ||
		redis.IsClusterDownError(err) || redis.IsNoReplicasError(err)
}
