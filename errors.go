package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/strictjson"
)

// Test for these with [errors.Is]. [StatusCode] gives their HTTP status.
var (
	// ErrLimitExceeded is matched by a [*LimitError].
	ErrLimitExceeded = errors.New("rediscaps: limit exceeded")

	// ErrDuplicate is matched by a [*DuplicateError].
	ErrDuplicate = errors.New("rediscaps: duplicate request")

	// ErrTooLarge is matched by a [*SizeError].
	ErrTooLarge = errors.New("rediscaps: too large")

	// ErrUnavailable means that no decision was possible, or that a cache could
	// not be reached. It wraps the causes.
	ErrUnavailable = quota.ErrUnavailable

	// ErrInvalid is about a value that a client may have sent, such as an empty
	// tenant or an amount out of range.
	ErrInvalid = errors.New("rediscaps: invalid request")

	// ErrConfig is the program's own mistake, such as a bad config, a missing
	// attribute or a negative number from a callback.
	ErrConfig = errors.New("rediscaps: misconfigured")

	// ErrOverrun is from [Reservation.Commit]: the tenant may be over its limit.
	ErrOverrun = quota.ErrOverrun

	// ErrLeaseLost is from [Reservation.Extend]: Redis no longer holds the
	// reservation, and its slot may have gone to another caller. It is also the
	// cause with which work is cancelled when it loses a concurrent limit's slot.
	ErrLeaseLost = quota.ErrLeaseLost

	// ErrMiss means that a cache has no entry.
	ErrMiss = errors.New("rediscaps: cache miss")

	// ErrNotFound is for a loader to return, wrapped or not, when the entity
	// does not exist. A [HashStore] can cache that answer, and then returns it
	// unwrapped. From a [MaxFunc] or a [CounterFunc] it says that the tenant does
	// not exist, and the limiter's caller gets it. From Resume or Refund it says that the ID is unknown.
	ErrNotFound = errors.New("rediscaps: not found")

	// ErrDecode means that a cached entry does not decode into the store's type.
	ErrDecode = errors.New("rediscaps: the cached entry does not decode")
)

// LimitError is a refusal by a [CountLimiter].
type LimitError struct {
	// Counter is the counter that refused. If several did, it is one that
	// waiting will not help, or else the one with the longest wait.
	Counter Counter

	// Requested is the amount that was asked of that counter.
	Requested int64

	// RetryAfter is how long to wait, if waiting can help: until a window resets,
	// a sliding limit has room for the amount, or a budget's period ends. It is a
	// guess of 1 s if work in flight, which may end at any moment, caused the
	// refusal, as under a concurrent limit.
	RetryAfter time.Duration
}

// Error names the counter and gives its numbers.
func (e *LimitError) Error() string {
	text := fmt.Sprintf("%v: %v: %s", ErrLimitExceeded, e.Counter.Key, e.numbers())
	if end := e.periodEnd(); end != "" {
		text += "; the period ends at " + end
	}
	return text
}

func (e *LimitError) numbers() string {
	c := e.Counter
	if c.Concurrent {
		return fmt.Sprintf("%d of %d running, %d requested", c.Reserved, c.Max, e.Requested)
	}
	text := fmt.Sprintf("%d of %d used%s", c.Used, c.Max, e.scope())
	if c.Reserved > 0 {
		text += fmt.Sprintf(", %d reserved", c.Reserved)
	}
	return text + fmt.Sprintf(", %d requested", e.Requested)
}

// scope returns the words that follow the limit's Max in a message.
func (e *LimitError) scope() string {
	switch c := e.Counter; {
	case c.Window > 0:
		return " per " + strictjson.Duration(c.Window).String()
	case c.Concurrent:
		return " at a time"
	case !c.PeriodEnd.IsZero():
		return " per period"
	}
	return ""
}

// periodEnd returns "" unless the limit is a budget.
func (e *LimitError) periodEnd() string {
	if e.Counter.PeriodEnd.IsZero() {
		return ""
	}
	return e.Counter.PeriodEnd.Format(time.RFC3339Nano)
}

// Is matches [ErrLimitExceeded].
func (e *LimitError) Is(target error) bool { return target == ErrLimitExceeded }

// SizeError is a refusal by a [SizeLimiter], or by a [HashStore] of a value over
// its MaxValueSize. Key.Limit is then the store's name.
type SizeError struct {
	Key Key
	Max int64

	// Size is the size that was checked or declared. For a stream it is the
	// bytes read when the limit was passed, and the whole may be more.
	Size int64
}

// Error names the limit and gives the sizes.
func (e *SizeError) Error() string {
	return fmt.Sprintf("%v: %v: %d bytes, and the most is %d", ErrTooLarge, e.Key, e.Size, e.Max)
}

// Is matches [ErrTooLarge].
func (e *SizeError) Is(target error) bool { return target == ErrTooLarge }

// Unwrap returns an [*http.MaxBytesError], for code that already knows that one.
func (e *SizeError) Unwrap() error { return &http.MaxBytesError{Limit: e.Max} }

// WithStatus returns err with an HTTP status, for example a 401 from a
// [RequestFunc] or a 404 from a [MaxFunc]. It returns nil for a nil err.
func WithStatus(err error, code int) error {
	if err == nil {
		return nil
	}
	return &statusError{error: err, code: code}
}

type statusError struct {
	error
	code int
}

func (e *statusError) Unwrap() error   { return e.error }
func (e *statusError) HTTPStatus() int { return e.code }

// statusClientClosedRequest is nginx's, and net/http has no name for it.
const statusClientClosedRequest = 499

// StatusCode returns the HTTP status for err:
//
//	nil               200
//	ErrUnavailable    503
//	ErrLimitExceeded  402 for a cap or a budget; 429 for a window, a sliding or a concurrent limit
//	ErrDuplicate      409
//	ErrTooLarge       413
//	ErrInvalid        400
//	ErrNotFound       404
//	context.Canceled  499, the usual status for a client that hung up
//	any other         500
//
// An error in the chain with a method HTTPStatus() int overrides the table, if
// it gives a status from 400 to 599.
func StatusCode(err error) int {
	if code, ok := ownStatus(err); ok {
		return code
	}
	switch {
	case err == nil:
		return http.StatusOK
	case errors.Is(err, ErrUnavailable):
		return http.StatusServiceUnavailable
	case errors.Is(err, ErrLimitExceeded):
		if refusal, ok := errors.AsType[*LimitError](err); ok && (refusal.Counter.Window > 0 || refusal.Counter.Concurrent) {
			return http.StatusTooManyRequests
		}
		return http.StatusPaymentRequired
	case errors.Is(err, ErrDuplicate):
		return http.StatusConflict
	case errors.Is(err, ErrTooLarge):
		return http.StatusRequestEntityTooLarge
	case errors.Is(err, ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, context.Canceled):
		return statusClientClosedRequest
	}
	return http.StatusInternalServerError
}

func ownStatus(err error) (int, bool) {
	var own interface{ HTTPStatus() int }
	if !errors.As(err, &own) {
		return 0, false
	}
	code := own.HTTPStatus()
	return code, code >= 400 && code <= 599
}

// invalidError is an ErrInvalid whose cause is fit to show to a client.
type invalidError struct{ cause string }

func (e *invalidError) Error() string        { return ErrInvalid.Error() + ": " + e.cause }
func (e *invalidError) Is(target error) bool { return target == ErrInvalid }

func invalidErrorf(format string, args ...any) error {
	clipAll(args)
	return &invalidError{cause: fmt.Sprintf(format, args...)}
}

func configErrorf(format string, args ...any) error {
	clipAll(args)
	return fmt.Errorf("%w: %w", ErrConfig, fmt.Errorf(format, args...))
}

// clip shortens text that is longer than any valid name or id, so that an error
// or a log line never repeats a huge input.
func clip(text string) string {
	const shown = 64 // characters
	if len(text) <= MaxIDLength {
		return text
	}
	return fmt.Sprintf("%.*s... (%d bytes)", shown, text, len(text))
}

// clipAll clips the arguments of a format that may hold a caller's text.
func clipAll(args []any) {
	for i, arg := range args {
		switch arg := arg.(type) {
		case string:
			args[i] = clip(arg)
		case Namespace:
			args[i] = clip(string(arg))
		case Key:
			args[i] = clip(arg.String())
		}
	}
}

// isPermanent reports whether a retry would get err again.
func isPermanent(err error) bool {
	if code, ok := ownStatus(err); ok {
		return code < http.StatusInternalServerError
	}
	return errors.Is(err, ErrConfig) || errors.Is(err, ErrInvalid) ||
		errors.Is(err, ErrNotFound) && !errors.Is(err, ErrUnavailable)
}

// isCancellation reports whether err is the caller's own cancellation.
func isCancellation(ctx context.Context, err error) bool {
	return errors.Is(err, context.Canceled) && ctx.Err() != nil
}

// unavailable wraps a failure in ErrUnavailable. Permanent errors, refusals and
// the caller's own cancellation are returned as they are.
func unavailable(ctx context.Context, err error) error {
	switch err.(type) { //nolint:errorlint // a refusal wrapped by a callback is a failure
	case nil, *LimitError, *SizeError, *DuplicateError:
		return err
	}
	if isCancellation(ctx, err) || isPermanent(err) || errors.Is(err, ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}
