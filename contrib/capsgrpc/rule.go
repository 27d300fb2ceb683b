package capsgrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/rediscaps/rediscaps"
)

// Rule applies one limiter to one method. Make one with [Count], [Size] or
// [CountStream]. The interceptor that is given it reports any mistake in it.
type Rule struct {
	method  string
	limiter any // a pointer, to tell a rule that is given twice
	charges bool
	err     error

	// A rule has one of these.
	guard       guard
	streamGuard streamGuard
}

// guard calls next if its limiter allows the message.
type guard func(ctx context.Context, msg any, next grpc.UnaryHandler) (any, error)

// Count returns a rule that runs a method's handler inside
// [rediscaps.CountLimiter.Do], with a nil error as success. The handler's whole
// database transaction must be over when it returns.
//
// The handler's context is the one that [rediscaps.CountLimiter.Report] needs. It
// is cancelled with the cause [rediscaps.ErrLeaseLost] if a concurrent limit's slot
// is lost. If the handler then returns that cancellation, the client gets Unavailable.
//
// If the handler fails after its client has hung up or its deadline has passed, a
// budget is charged the report, or else the estimate. A cap then keeps its slot for
// a tenth of the Lease, since the write may still land. It also does so after the
// codes Canceled, DeadlineExceeded and Unavailable.
//
// method is a full name, "/package.Service/Method", as in the generated
// constants that end in _FullMethodName. M is the method's request type, or an
// interface that it implements. requestOf says whose call it is and for how
// much; its error goes through [Error], so a gRPC status stays as it is.
func Count[M any](
	method string, limiter *rediscaps.CountLimiter, requestOf func(context.Context, M) (rediscaps.Request, error),
) Rule {
	rule := newRule(method, limiter, requestOf != nil, func(ctx context.Context, msg M, next grpc.UnaryHandler) (any, error) {
		req, err := requestOf(ctx, msg)
		if err != nil {
			return nil, Error(err)
		}
		var reply any
		err = runLimited(ctx, limiter, req, func(ctx context.Context) (err error) {
			reply, err = next(ctx, msg)
			return err
		})
		return reply, err
	})
	rule.charges = true
	return rule
}

// runLimited runs handler inside the limiter's Do, and returns the error for the client.
func runLimited(ctx context.Context, limiter *rediscaps.CountLimiter, req rediscaps.Request, handler func(context.Context) error) error {
	var result error
	ran := false
	err := limiter.Do(ctx, req, func(ctx context.Context) error {
		ran, result = true, handler(ctx)
		if errors.Is(result, context.Canceled) || errors.Is(result, rediscaps.ErrLeaseLost) || status.Code(result) == codes.Canceled {
			// Canceled would tell the client that it had hung up, and it would not retry.
			result = cmp.Or(lostSlot(ctx), result)
		}
		if code := status.Code(result); code == codes.Canceled || code == codes.DeadlineExceeded || code == codes.Unavailable {
			return context.DeadlineExceeded // Do cannot tell from a status that the write may still land.
		}
		return result
	})
	if !ran {
		return Error(err)
	}
	return result
}

// lostSlot returns an Unavailable if a limiter has cancelled ctx, and otherwise nil.
func lostSlot(ctx context.Context) error {
	if ctx.Err() == nil || !errors.Is(context.Cause(ctx), rediscaps.ErrLeaseLost) {
		return nil
	}
	return Error(fmt.Errorf("%w: %w", rediscaps.ErrUnavailable, rediscaps.ErrLeaseLost))
}

// Size returns a rule that refuses a call whose entity is too large. sizeOf says
// whose call it is and how many bytes count: the length of one field, or
// proto.Size of the whole. The rest is as for [Count].
//
// The message is in memory by then, so keep [grpc.MaxRecvMsgSize] as the bound
// for all tenants.
func Size[M any](
	method string, limiter *rediscaps.SizeLimiter, sizeOf func(context.Context, M) (rediscaps.Request, int64, error),
) Rule {
	return newRule(method, limiter, sizeOf != nil, func(ctx context.Context, msg M, next grpc.UnaryHandler) (any, error) {
		req, size, err := sizeOf(ctx, msg)
		if err == nil {
			err = limiter.Check(ctx, req, size)
		}
		if err != nil {
			return nil, Error(err)
		}
		return next(ctx, msg)
	})
}

func newRule[M, L any](
	method string, limiter *L, hasFunc bool, typed func(context.Context, M, grpc.UnaryHandler) (any, error),
) Rule {
	rule := Rule{method: method, limiter: limiter, err: checkGiven(limiter != nil, hasFunc)}
	if rule.err == nil {
		rule.err = checkMethod[M](method)
	}
	rule.guard = func(ctx context.Context, msg any, next grpc.UnaryHandler) (any, error) {
		m, ok := msg.(M)
		if !ok { // An earlier interceptor may have swapped the message.
			return nil, Error(fmt.Errorf("%w: the rule for %q: %w", rediscaps.ErrConfig, method, wrongType[M](msg)))
		}
		return typed(ctx, m, next)
	}
	return rule
}

func checkGiven(hasLimiter, hasFunc bool) error {
	switch {
	case !hasLimiter:
		return errors.New("its limiter is nil")
	case !hasFunc:
		return errors.New("its function is nil")
	}
	return nil
}

// checkMethod makes sure that a unary interceptor can be called for the method,
// and with an M. A rule that never matched would limit nothing.
func checkMethod[M any](fullName string) error {
	method, err := findMethod(fullName)
	if err != nil {
		return err
	}
	if method.IsStreamingClient() || method.IsStreamingServer() {
		return errors.New("the method streams, so a unary interceptor never sees it: use CountStream")
	}
	input, err := protoregistry.GlobalTypes.FindMessageByName(method.Input().FullName())
	if err != nil {
		return fmt.Errorf("its request type %s: %w", method.Input().FullName(), err)
	}
	msg := input.Zero().Interface()
	if _, ok := msg.(M); !ok {
		return wrongType[M](msg)
	}
	return nil
}

func findMethod(fullName string) (protoreflect.MethodDescriptor, error) {
	parts := strings.Split(fullName, "/")
	if len(parts) != 3 || parts[0] != "" {
		return nil, errors.New(`the name is not of the form "/package.Service/Method"`)
	}
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(parts[1])) // or nil
	service, ok := found.(protoreflect.ServiceDescriptor)
	if !ok {
		return nil, fmt.Errorf("no generated protobuf code in this program has the service %q", parts[1])
	}
	method := service.Methods().ByName(protoreflect.Name(parts[2]))
	if method == nil {
		return nil, fmt.Errorf("the service has no method %q", parts[2])
	}
	return method, nil
}

func wrongType[M any](msg any) error {
	return fmt.Errorf("its function takes a %v, but the request is a %T", reflect.TypeFor[M](), msg)
}
