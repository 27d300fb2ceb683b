package capsgrpc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"

	"github.com/rediscaps/rediscaps"
)

// UnaryServerInterceptor returns an interceptor that enforces the rules. Chain
// it after authentication. Methods without a rule pass through, and a handler's
// own error is not changed, unless it is the cancellation after a lost slot.
//
// A method may have several rules. Its [Size] rules run first, so that a call
// that is too large is charged nothing, and then its [Count] rules, in the order
// given.
//
// The error is a [rediscaps.ErrConfig] that names the cause: no rules, a nil
// limiter or function, a rule given twice, a function for another request type,
// or a method that streams or that the program's generated protobuf code lacks.
func UnaryServerInterceptor(rules ...Rule) (grpc.UnaryServerInterceptor, error) {
	if err := checkRules(rules, false); err != nil {
		return nil, err
	}
	guards := map[string][]guard{}
	for _, charges := range []bool{false, true} {
		for _, rule := range rules {
			if rule.charges == charges {
				guards[rule.method] = append(guards[rule.method], rule.guard)
			}
		}
	}
	return func(ctx context.Context, msg any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		for _, guard := range slices.Backward(guards[info.FullMethod]) {
			next := handler
			handler = func(ctx context.Context, msg any) (any, error) { return guard(ctx, msg, next) }
		}
		return handler(ctx, msg)
	}, nil
}

func checkRules(rules []Rule, forStreams bool) error {
	if err := firstMistake(rules, forStreams); err != nil {
		return fmt.Errorf("%w: capsgrpc: %w", rediscaps.ErrConfig, err)
	}
	return nil
}

func firstMistake(rules []Rule, forStreams bool) error {
	if len(rules) == 0 {
		return errors.New("there are no rules")
	}
	for i, rule := range rules {
		same := func(other Rule) bool { return other.method == rule.method && other.limiter == rule.limiter }
		switch {
		case rule.guard == nil && rule.streamGuard == nil:
			return fmt.Errorf("rules[%d] was not made by Count or Size, or by CountStream", i)
		case rule.err != nil:
			return fmt.Errorf("the rule for %q: %w", rule.method, rule.err)
		case forStreams && rule.streamGuard == nil:
			return fmt.Errorf("the rule for %q is for a unary method: give it to UnaryServerInterceptor", rule.method)
		case !forStreams && rule.guard == nil:
			return fmt.Errorf("the rule for %q is for a stream: give it to StreamServerInterceptor", rule.method)
		case slices.ContainsFunc(rules[:i], same):
			return fmt.Errorf("%q has two rules with the same limiter", rule.method)
		}
	}
	return nil
}
