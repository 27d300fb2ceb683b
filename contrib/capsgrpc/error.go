package capsgrpc

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/rediscaps/rediscaps"
)

// Error returns err as a gRPC error, or nil for nil:
//
//	ErrLimitExceeded  ResourceExhausted, with a QuotaFailure, and a RetryInfo if waiting can help
//	ErrTooLarge       ResourceExhausted, with a QuotaFailure
//	ErrDuplicate      AlreadyExists, or Aborted while the first request is running
//	ErrUnavailable    Unavailable, whatever its causes are
//	ErrInvalid        InvalidArgument
//	ErrNotFound       NotFound
//	a gRPC status     that status
//	a context's error Canceled or DeadlineExceeded
//	any other         Internal
//
// A budget's RetryInfo is the time to the end of its period, which the message
// names too. If work in flight caused the refusal, as under a concurrent limit, it is 1 s.
//
// An error from [rediscaps.WithStatus] gets the code nearest to its HTTP status.
//
// The client is told what [rediscaps.Explain] says, so never the
// text of an internal error nor the numbers of a Global limit. The result
// unwraps to err, for the server's logs.
//
// A QuotaFailure has one violation. Its QuotaId is the limit's name, and its
// Subject is "global", or "tenant:" and the tenant escaped as in a URL's path,
// since a protobuf string holds only UTF-8.
func Error(err error) error {
	if err == nil {
		return nil
	}
	return &statusError{status: statusOf(err), cause: err}
}

type statusError struct {
	status *status.Status
	cause  error
}

// Error leaves out the cause, since gRPC sends this text if the error is wrapped.
func (e *statusError) Error() string              { return e.status.String() }
func (e *statusError) GRPCStatus() *status.Status { return e.status }
func (e *statusError) Unwrap() error              { return e.cause }

// statusClientClosedRequest is the status of a caller that hung up.
const statusClientClosedRequest = 499

var codeByHTTPStatus = map[int]codes.Code{
	http.StatusBadRequest:            codes.InvalidArgument,
	http.StatusUnauthorized:          codes.Unauthenticated,
	http.StatusPaymentRequired:       codes.ResourceExhausted,
	http.StatusForbidden:             codes.PermissionDenied,
	http.StatusNotFound:              codes.NotFound,
	http.StatusConflict:              codes.Aborted,
	http.StatusRequestEntityTooLarge: codes.ResourceExhausted,
	http.StatusUnprocessableEntity:   codes.InvalidArgument,
	http.StatusTooManyRequests:       codes.ResourceExhausted,
	http.StatusNotImplemented:        codes.Unimplemented,
	http.StatusServiceUnavailable:    codes.Unavailable,
	http.StatusGatewayTimeout:        codes.DeadlineExceeded,
}

func statusOf(err error) *status.Status {
	httpStatus := rediscaps.StatusCode(err)
	if httpStatus == http.StatusInternalServerError || httpStatus == statusClientClosedRequest {
		return foreignStatus(err, httpStatus)
	}
	code, known := codeByHTTPStatus[httpStatus]
	duplicate, _ := errors.AsType[*rediscaps.DuplicateError](err)
	switch {
	case httpStatus == http.StatusConflict && errors.Is(err, rediscaps.ErrDuplicate) && (duplicate == nil || !duplicate.Running):
		code = codes.AlreadyExists // Aborted would ask for a retry.
	case known:
	case httpStatus < http.StatusInternalServerError:
		code = codes.FailedPrecondition
	default:
		code = codes.Internal
	}
	message := cmp.Or(rediscaps.Explain(err), http.StatusText(httpStatus))
	plain := status.New(code, message)
	if code != codes.ResourceExhausted {
		return plain
	}
	detailed, detailsErr := plain.WithDetails(refusalDetails(err, message)...)
	if detailsErr != nil {
		return plain // A refusal without details is still a refusal.
	}
	return detailed
}

// foreignStatus is for errors that rediscaps has no answer to.
func foreignStatus(err error, httpStatus int) *status.Status {
	var own interface{ GRPCStatus() *status.Status }
	switch {
	case errors.As(err, &own) && own.GRPCStatus().Code() != codes.OK:
		return own.GRPCStatus()
	case httpStatus == statusClientClosedRequest || errors.Is(err, context.Canceled):
		return status.FromContextError(context.Canceled)
	case errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(context.DeadlineExceeded)
	}
	return status.New(codes.Internal, http.StatusText(http.StatusInternalServerError))
}

func refusalDetails(err error, description string) []protoadapt.MessageV1 {
	if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
		details := []protoadapt.MessageV1{quotaFailure(refusal.Counter.Key, refusal.Counter.Max, description)}
		if refusal.RetryAfter > 0 {
			details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(refusal.RetryAfter)})
		}
		return details
	}
	if refusal, ok := errors.AsType[*rediscaps.SizeError](err); ok {
		return []protoadapt.MessageV1{quotaFailure(refusal.Key, refusal.Max, description)}
	}
	return nil
}

func quotaFailure(key rediscaps.Key, most int64, description string) *errdetails.QuotaFailure {
	violation := &errdetails.QuotaFailure_Violation{Subject: "global", QuotaId: key.Limit, Description: description}
	if key.Tenant != "" {
		violation.Subject, violation.QuotaValue = "tenant:"+url.PathEscape(key.Tenant), most
	}
	return &errdetails.QuotaFailure{Violations: []*errdetails.QuotaFailure_Violation{violation}}
}
