package capsgrpc_test

import (
	"context"
	"errors"
	"strings"
	"sync"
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
)

func TestRacingCallsStopAtTheCap(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 5})
	var calls sync.WaitGroup
	for range 40 {
		calls.Go(func() {
			assert.Contains(t, []codes.Code{codes.OK, codes.ResourceExhausted}, s.create(t, "acme", "x").Code())
		})
	}
	calls.Wait()
	assert.EqualValues(t, 5, s.table.Total("acme"))

	violation, retry := refusalOf(t, s.create(t, "acme", "x"))
	assert.Equal(t, "tenant:acme", violation.GetSubject())
	assert.Equal(t, "projects", violation.GetQuotaId())
	assert.EqualValues(t, 5, violation.GetQuotaValue())
	assert.Contains(t, violation.GetDescription(), "5 of 5 used")
	assert.Nil(t, retry, "waiting does not help at a cap")

	assert.Equal(t, codes.OK, s.create(t, "other", "x").Code())
	_, err := s.client.EmptyCall(t.Context(), &pb.Empty{})
	assert.NoError(t, err, "a method without a rule needs no tenant and no room")
}

func TestHandlersErrorIsUnchangedAndCostsNothing(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	_, err := s.client.UnaryCall(as(t, "acme"), &pb.SimpleRequest{ResponseStatus: &pb.EchoStatus{Message: "name taken"}})
	assert.Equal(t, codes.Unknown, status.Code(err))
	assert.Equal(t, "name taken", status.Convert(err).Message())
	assert.Equal(t, codes.OK, s.create(t, "acme", "x").Code())
}

func TestWindowSaysWhenToRetry(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1, Window: time.Minute})
	require.Equal(t, codes.OK, s.create(t, "acme", "x").Code())
	s.redis.Advance(20 * time.Second)

	_, retry := refusalOf(t, s.create(t, "acme", "x"))
	assert.Equal(t, 40*time.Second, retry.GetRetryDelay().AsDuration())
	s.redis.Advance(40 * time.Second)
	assert.Equal(t, codes.OK, s.create(t, "acme", "x").Code())
}

func TestTooLargeCallIsChargedNothing(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1, Window: time.Minute}) // A window gives nothing back.
	violation, _ := refusalOf(t, s.create(t, "acme", "123456789"))
	assert.Equal(t, "payload", violation.GetQuotaId())
	assert.EqualValues(t, 8, violation.GetQuotaValue())
	assert.Equal(t, codes.OK, s.create(t, "acme", "12345678").Code())
}

func TestEveryCountRuleOfAMethodHolds(t *testing.T) {
	roomy, tight := newShop(t, rediscaps.Limit{Max: 5}), newShop(t, rediscaps.Limit{Max: 1, Window: time.Minute})
	interceptor, err := capsgrpc.UnaryServerInterceptor(
		capsgrpc.Count(createMethod, roomy.counts, callerOf), capsgrpc.Count(createMethod, tight.counts, callerOf))
	require.NoError(t, err)
	roomy.client = serve(t, roomy, interceptor)

	require.Equal(t, codes.OK, roomy.create(t, "acme", "x").Code())
	_, retry := refusalOf(t, roomy.create(t, "acme", "x"))
	assert.NotNil(t, retry)
	left, err := roomy.counts.Available(t.Context(), rediscaps.For("acme"))
	require.NoError(t, err)
	assert.EqualValues(t, 4, left, "the first rule's slot comes back")
}

func TestTenantThatIsNotUTF8KeepsItsDetails(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 0})
	violation, _ := refusalOf(t, s.create(t, "a\xff\n%b", "x"))
	assert.Equal(t, "tenant:a%FF%0A%25b", violation.GetSubject())
}

func TestGlobalLimitKeepsItsNumbersSecret(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1, Window: time.Hour, Global: true})
	require.Equal(t, codes.OK, s.create(t, "acme", "x").Code())
	violation, _ := refusalOf(t, s.create(t, "other", "x"))
	assert.Equal(t, "global", violation.GetSubject())
	assert.Zero(t, violation.GetQuotaValue())
	assert.NotContains(t, violation.GetDescription(), "1")
}

func TestBadCallersNeverReachTheHandler(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	_, err := s.client.UnaryCall(t.Context(), &pb.SimpleRequest{})
	assert.Equal(t, codes.Unauthenticated, status.Code(err))

	for _, tenant := range []string{"", strings.Repeat("x", rediscaps.MaxIDLength+1)} {
		got := s.create(t, tenant, "x")
		assert.Equal(t, codes.InvalidArgument, got.Code())
		assert.Contains(t, got.Message(), "tenant")
		assert.Zero(t, s.table.Total(tenant))
	}
}

func TestOutageFailsClosedAndSaysNothingOfItsCause(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	s.redis.SetDown(true)
	s.table.SetError(errors.New("password rejected"))
	got := s.create(t, "acme", "x")
	assert.Equal(t, codes.Unavailable, got.Code())
	assert.NotContains(t, got.Message(), "password")
	assert.Zero(t, s.table.Total("acme"))
}

func TestSwappedMessageFailsClosed(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	interceptor, err := capsgrpc.UnaryServerInterceptor(capsgrpc.Size(createMethod, s.sizes, payloadOf))
	require.NoError(t, err)
	_, err = interceptor(t.Context(), &pb.Empty{}, &grpc.UnaryServerInfo{FullMethod: createMethod},
		func(context.Context, any) (any, error) { return nil, errors.New("the handler ran") })
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
	assert.Equal(t, codes.Internal, status.Code(err))
}

func TestMistakenRulesAreRefused(t *testing.T) {
	s := newShop(t, rediscaps.Limit{Max: 1})
	count := func(method string) capsgrpc.Rule { return capsgrpc.Count(method, s.counts, callerOf) }
	for _, tc := range []struct {
		cause string
		rules []capsgrpc.Rule
	}{
		{"no rules", nil},
		{"rules[1] was not made by Count or Size", []capsgrpc.Rule{count(createMethod), {}}},
		{"limiter is nil", []capsgrpc.Rule{capsgrpc.Count(createMethod, nil, callerOf)}},
		{"limiter is nil", []capsgrpc.Rule{capsgrpc.Size(createMethod, nil, payloadOf)}},
		{"function is nil", []capsgrpc.Rule{capsgrpc.Count[any](createMethod, s.counts, nil)}},
		{"function is nil", []capsgrpc.Rule{capsgrpc.Size[any](createMethod, s.sizes, nil)}},
		{"not of the form", []capsgrpc.Rule{count("")}},
		{"not of the form", []capsgrpc.Rule{count(createMethod[1:])}},
		{`the service "TestService"`, []capsgrpc.Rule{count("/TestService/UnaryCall")}},
		{`the service "grpc.testing.Empty"`, []capsgrpc.Rule{count("/grpc.testing.Empty/UnaryCall")}},
		{`no method "unaryCall"`, []capsgrpc.Rule{count("/grpc.testing.TestService/unaryCall")}},
		{"streams", []capsgrpc.Rule{count(pb.TestService_StreamingInputCall_FullMethodName)}},
		{"streams", []capsgrpc.Rule{count(pb.TestService_StreamingOutputCall_FullMethodName)}},
		{"is a *grpc_testing.Empty", []capsgrpc.Rule{capsgrpc.Size(pb.TestService_EmptyCall_FullMethodName, s.sizes, payloadOf)}},
		{"two rules with the same limiter", []capsgrpc.Rule{count(createMethod), count(createMethod)}},
	} {
		_, err := capsgrpc.UnaryServerInterceptor(tc.rules...)
		assert.ErrorIs(t, err, rediscaps.ErrConfig, tc.cause)
		assert.ErrorContains(t, err, tc.cause)
	}
}

func TestACodeThatLeavesAWriteInDoubtKeepsTheSlot(t *testing.T) {
	for code, kept := range map[codes.Code]bool{
		codes.Canceled: true, codes.DeadlineExceeded: true, codes.Unavailable: true, codes.AlreadyExists: false,
	} {
		s, failure := newShop(t, rediscaps.Limit{Max: 1}), status.Error(code, "from the database")
		intercept, err := capsgrpc.UnaryServerInterceptor(capsgrpc.Count(createMethod, s.counts,
			func(context.Context, any) (rediscaps.Request, error) { return rediscaps.For("acme"), nil }))
		require.NoError(t, err)
		_, err = intercept(t.Context(), &pb.SimpleRequest{}, &grpc.UnaryServerInfo{FullMethod: createMethod},
			func(context.Context, any) (any, error) { return nil, failure })
		assert.Same(t, failure, err)
		_, err = s.counts.Reserve(t.Context(), rediscaps.For("acme").Wait(time.Millisecond))
		assert.Equal(t, kept, errors.Is(err, rediscaps.ErrLimitExceeded), code)
	}
}
