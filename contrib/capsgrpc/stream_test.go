package capsgrpc_test

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsgrpc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

const chatMethod = pb.TestService_FullDuplexCall_FullMethodName

type (
	chatStream = pb.TestService_FullDuplexCallServer
	chatClient = pb.TestService_FullDuplexCallClient
)

// chat is a server that allows a tenant one call at a time, and 100 tokens a month.
type chat struct {
	pb.UnimplementedTestServiceServer
	redis   *redistest.Redis
	limiter *rediscaps.CountLimiter
	client  pb.TestServiceClient
	stream  func(*chat, chatStream) error
	unary   func(*chat, context.Context) error
	ended   chan error // a stream's result, once the limiter is done with it
}

func estimateOf(ctx context.Context) (rediscaps.Request, error) {
	req, err := callerOf(ctx, nil)
	return req.NFor("tokens", 50), err
}

func (c *chat) start(t *testing.T, lease time.Duration, more ...capsgrpc.Rule) *chat {
	t.Helper()
	c.redis, c.ended = redistest.New(t), make(chan error, 10)
	var err error
	c.limiter, err = rediscaps.NewCountLimiter(c.redis.Client, rediscaps.CountConfig{
		Lease: lease, Timeout: 20 * time.Second,
		Limits: []rediscaps.Limit{
			{Namespace: "ai", Name: "calls", Max: 1, Concurrent: true},
			{Namespace: "ai", Name: "monthly", Max: 100, Period: rediscaps.Month, Unit: "tokens"},
		},
	})
	require.NoError(t, err)
	streams, err := capsgrpc.StreamServerInterceptor(append([]capsgrpc.Rule{capsgrpc.CountStream(chatMethod, c.limiter, estimateOf)}, more...)...)
	require.NoError(t, err)
	calls, err := capsgrpc.UnaryServerInterceptor(capsgrpc.Count(createMethod, c.limiter,
		func(ctx context.Context, _ any) (rediscaps.Request, error) { return estimateOf(ctx) }))
	require.NoError(t, err)
	noteEnd := func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		err := next(server, stream)
		c.ended <- err
		return err
	}
	c.client = serveWith(t, c, grpc.ChainStreamInterceptor(noteEnd, streams), grpc.UnaryInterceptor(calls))
	return c
}

func (c *chat) FullDuplexCall(stream chatStream) error { return c.stream(c, stream) }

func (c *chat) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{}, c.unary(c, ctx)
}

func (*chat) StreamingOutputCall(*pb.StreamingOutputCallRequest, pb.TestService_StreamingOutputCallServer) error {
	return nil
}

// answerEach charges 7 tokens for each answer, and never looks at its context.
func answerEach(c *chat, stream chatStream) error {
	for used := int64(7); ; used += 7 {
		if _, err := stream.Recv(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := errors.Join(c.limiter.Report(stream.Context(), "tokens", used), stream.Send(&pb.StreamingOutputCallResponse{})); err != nil {
			return err
		}
	}
}

func (c *chat) open(ctx context.Context, t *testing.T) chatClient {
	t.Helper()
	stream, err := c.client.FullDuplexCall(ctx)
	require.NoError(t, err)
	return stream
}

func ask(stream chatClient) error {
	_ = stream.Send(&pb.StreamingOutputCallRequest{}) // Recv has the status.
	_, err := stream.Recv()
	return err
}

func (c *chat) assertIdleWith(t *testing.T, tokens int64) {
	t.Helper()
	counters, err := c.limiter.Counters(t.Context(), rediscaps.For("acme"))
	require.NoError(t, err)
	assert.Zero(t, counters[0].Reserved, "running")
	assert.Equal(t, tokens, counters[1].Used, "tokens")
}

func TestAStreamHoldsItsSlotUntilItEnds(t *testing.T) {
	c := (&chat{stream: answerEach}).start(t, 0)
	first := c.open(as(t, "acme"), t)
	require.NoError(t, ask(first))

	violation, retry := refusalOf(t, status.Convert(ask(c.open(as(t, "acme"), t))))
	assert.Equal(t, "calls", violation.GetQuotaId())
	assert.Equal(t, time.Second, retry.GetRetryDelay().AsDuration())
	assert.NoError(t, ask(c.open(as(t, "other"), t)))

	require.NoError(t, first.CloseSend())
	_, err := first.Recv()
	require.ErrorIs(t, err, io.EOF)
	c.assertIdleWith(t, 7)
	assert.NoError(t, ask(c.open(as(t, "acme"), t)))
}

func TestAClientThatHangsUpPaysForWhatItGot(t *testing.T) {
	c := (&chat{stream: answerEach}).start(t, 0)
	ctx, hangUp := context.WithCancel(as(t, "acme"))
	stream := c.open(ctx, t)
	for range 15 {
		require.NoError(t, ask(stream))
	}
	hangUp()
	assert.Equal(t, codes.Canceled, status.Code(<-c.ended))
	c.assertIdleWith(t, 105)

	violation, retry := refusalOf(t, status.Convert(ask(c.open(as(t, "acme"), t))))
	assert.Equal(t, "monthly", violation.GetQuotaId())
	assert.NotNil(t, retry)
}

func TestAUnaryHandlerCanReport(t *testing.T) {
	c := (&chat{unary: func(c *chat, ctx context.Context) error { return c.limiter.Report(ctx, "tokens", 3) }}).start(t, 0)
	_, err := c.client.UnaryCall(as(t, "acme"), &pb.SimpleRequest{})
	require.NoError(t, err)
	c.assertIdleWith(t, 3)
}

// loseSlot cuts Redis off, and waits until the work is cancelled.
func (c *chat) loseSlot(ctx context.Context, t *testing.T) {
	c.redis.SetDown(true)
	select {
	case <-ctx.Done():
	case <-time.After(20 * time.Second):
	}
	assert.ErrorIs(t, context.Cause(ctx), rediscaps.ErrLeaseLost)
}

func TestALostSlotEndsTheStream(t *testing.T) {
	own := status.Error(codes.DataLoss, "its own")
	for name, tc := range map[string]struct {
		then func(chatStream) error
		want codes.Code
	}{
		"Send fails":          {func(s chatStream) error { return s.Send(&pb.StreamingOutputCallResponse{}) }, codes.Unavailable},
		"Recv fails":          {func(s chatStream) error { return s.RecvMsg(&pb.StreamingOutputCallRequest{}) }, codes.Unavailable},
		"the context's error": {func(s chatStream) error { return s.Context().Err() }, codes.Unavailable},
		"the context's cause": {func(s chatStream) error { return context.Cause(s.Context()) }, codes.Unavailable},
		"a cancelled call":    {func(s chatStream) error { return status.FromContextError(s.Context().Err()).Err() }, codes.Unavailable},
		"another error stays": {func(chatStream) error { return own }, codes.DataLoss},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := (&chat{stream: func(c *chat, stream chatStream) error {
				c.loseSlot(stream.Context(), t)
				return tc.then(stream)
			}}).start(t, 2*time.Second)
			_, err := c.open(as(t, "acme"), t).Recv()
			assert.Equal(t, tc.want, status.Code(err), err)
			assert.Equal(t, tc.want == codes.Unavailable, errors.Is(<-c.ended, rediscaps.ErrLeaseLost))
		})
	}
}

func TestAMessageThatComesAfterTheSlotIsLostIsNotHandled(t *testing.T) {
	t.Parallel()
	running := make(chan context.Context, 1)
	c := (&chat{stream: func(_ *chat, stream chatStream) error {
		running <- stream.Context()
		_, err := stream.Recv()
		return err
	}}).start(t, 2*time.Second)
	stream := c.open(as(t, "acme"), t)
	select {
	case ctx := <-running:
		c.loseSlot(ctx, t)
	case err := <-c.ended:
		t.Fatal(err)
	}
	assert.Equal(t, codes.Unavailable, status.Code(ask(stream)))
}

func TestALostSlotMakesAUnaryCallUnavailable(t *testing.T) {
	t.Parallel()
	var ran atomic.Bool
	c := (&chat{unary: func(c *chat, ctx context.Context) error {
		ran.Store(true)
		c.loseSlot(ctx, t)
		return ctx.Err()
	}}).start(t, 2*time.Second)
	_, err := c.client.UnaryCall(as(t, "acme"), &pb.SimpleRequest{})
	assert.True(t, ran.Load())
	assert.Equal(t, codes.Unavailable, status.Code(err))
}

func TestEveryRuleOfAStreamHoldsAndCanBeReportedTo(t *testing.T) {
	hourly, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "ai", Name: "hourly", Max: 60, Window: time.Hour, Unit: "tokens"}},
	})
	require.NoError(t, err)
	c := (&chat{stream: func(c *chat, stream chatStream) error {
		return errors.Join(c.limiter.Report(stream.Context(), "tokens", 20), hourly.Report(stream.Context(), "tokens", 20))
	}}).start(t, 0, capsgrpc.CountStream(chatMethod, hourly, estimateOf))

	require.ErrorIs(t, ask(c.open(as(t, "acme"), t)), io.EOF)
	violation, _ := refusalOf(t, status.Convert(ask(c.open(as(t, "acme"), t))))
	assert.Contains(t, violation.GetDescription(), "20 of 60 used")
	c.assertIdleWith(t, 20)
}

func TestOnlyAStreamWithARuleNeedsACaller(t *testing.T) {
	c := (&chat{stream: answerEach}).start(t, 0)
	assert.Equal(t, codes.Unauthenticated, status.Code(ask(c.open(t.Context(), t))))
	assert.Equal(t, codes.InvalidArgument, status.Code(ask(c.open(as(t, ""), t))))

	unlimited, err := c.client.StreamingOutputCall(t.Context(), &pb.StreamingOutputCallRequest{})
	require.NoError(t, err)
	_, err = unlimited.Recv()
	assert.ErrorIs(t, err, io.EOF)
}

func TestMistakenStreamRulesAreRefused(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	count := func(method string) capsgrpc.Rule { return capsgrpc.CountStream(method, s.counts, estimateOf) }
	for cause, rules := range map[string][]capsgrpc.Rule{
		"no rules":                        nil,
		"rules[0] was not made by":        {{}},
		"limiter is nil":                  {capsgrpc.CountStream(chatMethod, nil, estimateOf)},
		"function is nil":                 {capsgrpc.CountStream(chatMethod, s.counts, nil)},
		`no method "Chat"`:                {count("/grpc.testing.TestService/Chat")},
		"is unary":                        {count(createMethod)},
		"two rules with the same limiter": {count(chatMethod), count(chatMethod)},
		"to UnaryServerInterceptor":       {capsgrpc.Count(createMethod, s.counts, callerOf)},
	} {
		_, err := capsgrpc.StreamServerInterceptor(rules...)
		assert.ErrorIs(t, err, rediscaps.ErrConfig, cause)
		assert.ErrorContains(t, err, cause)
	}
	_, err := capsgrpc.UnaryServerInterceptor(count(chatMethod))
	assert.ErrorContains(t, err, "to StreamServerInterceptor")

	_, err = capsgrpc.StreamServerInterceptor(
		count(pb.TestService_StreamingInputCall_FullMethodName), count(pb.TestService_StreamingOutputCall_FullMethodName))
	assert.NoError(t, err)
}

func TestAClientThatHangsUpBeforeAnyReportPaysTheEstimate(t *testing.T) {
	ctx, hangUp := context.WithCancel(as(t, "acme"))
	c := (&chat{stream: func(_ *chat, stream chatStream) error {
		hangUp()
		_, err := stream.Recv()
		return err
	}}).start(t, 0)
	_, _ = c.client.FullDuplexCall(ctx)
	require.Equal(t, codes.Canceled, status.Code(<-c.ended))
	c.assertIdleWith(t, 50)

	ctx, hangUpUnary := context.WithCancel(as(t, "acme"))
	c = (&chat{unary: func(_ *chat, ctx context.Context) error {
		hangUpUnary()
		<-ctx.Done()
		return status.Error(codes.Internal, "the upstream call failed")
	}}).start(t, 0)
	_, err := c.client.UnaryCall(ctx, &pb.SimpleRequest{})
	require.Equal(t, codes.Canceled, status.Code(err))
	assert.Eventually(t, func() bool {
		counters, err := c.limiter.Counters(t.Context(), rediscaps.For("acme"))
		return err == nil && counters[1].Used == 50
	}, 20*time.Second, 10*time.Millisecond)
}
