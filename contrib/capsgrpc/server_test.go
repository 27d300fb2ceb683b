package capsgrpc_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/contrib/capsgrpc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

const (
	createMethod = pb.TestService_UnaryCall_FullMethodName
	tenantHeader = "tenant-bin" // binary, so that it carries any bytes
)

// shop is a real gRPC server and its client. UnaryCall creates an entity.
type shop struct {
	pb.UnimplementedTestServiceServer
	redis  *redistest.Redis
	table  capstest.Table
	counts *rediscaps.CountLimiter
	sizes  *rediscaps.SizeLimiter
	client pb.TestServiceClient
}

// newShop enforces limit, and payloads of at most 8 bytes.
func newShop(t *testing.T, limit rediscaps.Limit) *shop {
	t.Helper()
	newRedis := redistest.New
	if limit.Window > 0 {
		newRedis = redistest.NewMini // The tests compare retry delays exactly.
	}
	s := &shop{redis: newRedis(t)}
	limit.Namespace, limit.Name = "shop", "projects"
	var err error
	s.counts, err = rediscaps.NewCountLimiter(s.redis.Client, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{limit}, Counter: s.table.Counter,
	})
	require.NoError(t, err)
	s.sizes, err = rediscaps.NewSizeLimiter(s.redis.Client, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "payload", Max: 8}},
	})
	require.NoError(t, err)

	interceptor, err := capsgrpc.UnaryServerInterceptor(
		capsgrpc.Count(createMethod, s.counts, callerOf),
		capsgrpc.Size(createMethod, s.sizes, payloadOf),
	)
	require.NoError(t, err)
	s.client = serve(t, s, interceptor)
	return s
}

func serve(t *testing.T, service pb.TestServiceServer, interceptors ...grpc.UnaryServerInterceptor) pb.TestServiceClient {
	t.Helper()
	return serveWith(t, service, grpc.ChainUnaryInterceptor(interceptors...))
}

func serveWith(t *testing.T, service pb.TestServiceServer, options ...grpc.ServerOption) pb.TestServiceClient {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(options...)
	pb.RegisterTestServiceServer(server, service)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn)
}

func callerOf(ctx context.Context, _ any) (rediscaps.Request, error) {
	tenants := metadata.ValueFromIncomingContext(ctx, tenantHeader)
	if len(tenants) != 1 {
		return rediscaps.Request{}, status.Error(codes.Unauthenticated, "name one tenant")
	}
	return rediscaps.For(tenants[0]), nil
}

func payloadOf(ctx context.Context, msg *pb.SimpleRequest) (rediscaps.Request, int64, error) {
	req, err := callerOf(ctx, msg)
	return req, int64(len(msg.GetPayload().GetBody())), err
}

// UnaryCall echoes the payload, or fails if the message asks for a status.
func (s *shop) UnaryCall(ctx context.Context, msg *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	if wanted := msg.GetResponseStatus(); wanted != nil {
		return nil, errors.New(wanted.GetMessage())
	}
	req, err := callerOf(ctx, msg)
	if err != nil {
		return nil, err
	}
	s.table.Insert(req)
	return &pb.SimpleResponse{Payload: msg.GetPayload()}, nil
}

func (s *shop) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) { return &pb.Empty{}, nil }

func as(t *testing.T, tenant string) context.Context {
	return metadata.AppendToOutgoingContext(t.Context(), tenantHeader, tenant)
}

func (s *shop) create(t *testing.T, tenant, payload string) *status.Status {
	reply, err := s.client.UnaryCall(as(t, tenant), &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte(payload)}})
	if err == nil && string(reply.GetPayload().GetBody()) != payload {
		t.Errorf("the reply %v is not the handler's", reply)
	}
	return status.Convert(err)
}

// refusalOf returns the details of a refusal. The RetryInfo may be nil.
func refusalOf(t *testing.T, s *status.Status) (violation *errdetails.QuotaFailure_Violation, retry *errdetails.RetryInfo) {
	t.Helper()
	require.Equal(t, codes.ResourceExhausted, s.Code(), s.Message())
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.QuotaFailure:
			require.Len(t, detail.GetViolations(), 1)
			violation = detail.GetViolations()[0]
		case *errdetails.RetryInfo:
			retry = detail
		}
	}
	require.NotNil(t, violation)
	return violation, retry
}
