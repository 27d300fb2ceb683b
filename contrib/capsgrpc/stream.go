package capsgrpc

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc"

	"github.com/rediscaps/rediscaps"
)

// streamGuard calls next if its limiter admits the stream.
type streamGuard func(server any, stream grpc.ServerStream, next grpc.StreamHandler) error

// CountStream is [Count] for a method that streams in either direction. Give the
// rule to [StreamServerInterceptor]. requestOf runs before the first message, so it
// has only the stream's context, with its metadata.
//
// A stream is one request, and holds a concurrent limit's slot until its handler
// returns. The stream's Context is the one that [rediscaps.CountLimiter.Report]
// needs. Report the running total after each message, so that a client who hangs
// up pays for what it got.
//
// If the slot is lost, that context is cancelled with the cause
// [rediscaps.ErrLeaseLost], and Send and Recv fail with Unavailable. gRPC cannot
// interrupt a Send or Recv that is already waiting for the client.
func CountStream(
	method string, limiter *rediscaps.CountLimiter, requestOf func(context.Context) (rediscaps.Request, error),
) Rule {
	rule := Rule{method: method, limiter: limiter, err: checkGiven(limiter != nil, requestOf != nil)}
	if rule.err == nil {
		rule.err = checkStreamMethod(method)
	}
	rule.streamGuard = func(server any, stream grpc.ServerStream, next grpc.StreamHandler) error {
		req, err := requestOf(stream.Context())
		if err != nil {
			return Error(err)
		}
		return runLimited(stream.Context(), limiter, req, func(ctx context.Context) error {
			return next(server, &limitedStream{ServerStream: stream, ctx: ctx})
		})
	}
	return rule
}

func checkStreamMethod(fullName string) error {
	method, err := findMethod(fullName)
	if err == nil && !method.IsStreamingClient() && !method.IsStreamingServer() {
		return errors.New("the method is unary, so a stream interceptor never sees it: use Count")
	}
	return err
}

// StreamServerInterceptor is [UnaryServerInterceptor] for the rules that
// [CountStream] makes. A method's rules run in the order given. Any other rule is
// a [rediscaps.ErrConfig], since it would limit nothing.
func StreamServerInterceptor(rules ...Rule) (grpc.StreamServerInterceptor, error) {
	if err := checkRules(rules, true); err != nil {
		return nil, err
	}
	guards := map[string][]streamGuard{}
	for _, rule := range rules {
		guards[rule.method] = append(guards[rule.method], rule.streamGuard)
	}
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		for _, guard := range slices.Backward(guards[info.FullMethod]) {
			next := handler
			handler = func(server any, stream grpc.ServerStream) error { return guard(server, stream, next) }
		}
		return handler(server, stream)
	}, nil
}

// limitedStream is a stream inside a limiter's Do. gRPC's own Send and Recv know
// nothing of Do's context, and many handlers look only at their errors.
type limitedStream struct {
	grpc.ServerStream
	ctx context.Context //nolint:containedctx // it is the stream's context
}

func (s *limitedStream) Context() context.Context { return s.ctx }

func (s *limitedStream) SendMsg(msg any) error {
	if err := lostSlot(s.ctx); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(msg)
}

func (s *limitedStream) RecvMsg(msg any) error {
	if err := lostSlot(s.ctx); err != nil {
		return err
	}
	if err := s.ServerStream.RecvMsg(msg); err != nil {
		return err
	}
	return lostSlot(s.ctx) // It may have been lost during the wait.
}
