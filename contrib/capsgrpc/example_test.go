package capsgrpc_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsgrpc"
)

type service struct {
	pb.UnimplementedTestServiceServer
}

func (service) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{}, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// tenantOf stands for what your authentication has put in the context.
func tenantOf(context.Context) string { return "acme" }

func ExampleUnaryServerInterceptor() {
	embedded := must(miniredis.Run())
	defer embedded.Close()
	rdb := redis.NewClient(&redis.Options{Addr: embedded.Addr()})
	creates := must(rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "creates", Max: 1, Window: time.Minute}},
	}))
	sizes := must(rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "payload", Max: 1024}},
	}))

	limits, err := capsgrpc.UnaryServerInterceptor(
		capsgrpc.Count(pb.TestService_UnaryCall_FullMethodName, creates,
			func(ctx context.Context, _ *pb.SimpleRequest) (rediscaps.Request, error) {
				return rediscaps.For(tenantOf(ctx)), nil
			}),
		capsgrpc.Size(pb.TestService_UnaryCall_FullMethodName, sizes,
			func(ctx context.Context, msg *pb.SimpleRequest) (rediscaps.Request, int64, error) {
				return rediscaps.For(tenantOf(ctx)), int64(len(msg.GetPayload().GetBody())), nil
			}),
	)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(limits))
	pb.RegisterTestServiceServer(server, service{})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer func() { _ = conn.Close() }()
	for _, size := range []int{2000, 10, 10} {
		msg := &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, size)}}
		_, err := pb.NewTestServiceClient(conn).UnaryCall(context.Background(), msg)
		fmt.Println(err)
	}
	// Output:
	// rpc error: code = ResourceExhausted desc = The limit "payload" allows at most 1024 bytes.
	// <nil>
	// rpc error: code = ResourceExhausted desc = The limit "creates" is reached: 1 of 1 used per 1m, 1 requested.
}

// model streams three tokens.
type model struct {
	pb.UnimplementedTestServiceServer
	ai *rediscaps.CountLimiter
}

func (m model) StreamingOutputCall(_ *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	for sent := range int64(3) {
		if err := stream.Send(&pb.StreamingOutputCallResponse{}); err != nil {
			return err
		}
		if err := m.ai.Report(stream.Context(), "tokens", sent+1); err != nil {
			return capsgrpc.Error(err)
		}
	}
	return nil
}

func ExampleStreamServerInterceptor() {
	ai := must(rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{
		{Namespace: "ai", Name: "monthly", Max: 10_000, Period: rediscaps.Month, Unit: "tokens"},
		{Namespace: "ai", Name: "streams", Max: 2, Concurrent: true},
	}}))

	limits, err := capsgrpc.StreamServerInterceptor(
		capsgrpc.CountStream(pb.TestService_StreamingOutputCall_FullMethodName, ai,
			func(ctx context.Context) (rediscaps.Request, error) {
				return rediscaps.For(tenantOf(ctx)).NFor("tokens", 500), nil
			}),
	)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainStreamInterceptor(limits))
	pb.RegisterTestServiceServer(server, model{ai: ai})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer func() { _ = conn.Close() }()
	ctx := context.Background()
	stream := must(pb.NewTestServiceClient(conn).StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{}))
	for err == nil {
		_, err = stream.Recv()
	}
	fmt.Println(err, must(ai.Counters(ctx, rediscaps.For("acme")))[0].Used)
	// Output: EOF 3
}

func ExampleError() {
	// What CountLimiter.Do returns to a handler when a window is full.
	refusal := &rediscaps.LimitError{
		Counter:    rediscaps.Counter{Key: rediscaps.Key{Limit: "creates", Tenant: "acme"}, Max: 60, Used: 60, Window: time.Minute},
		Requested:  1,
		RetryAfter: 12 * time.Second,
	}

	sent := status.Convert(capsgrpc.Error(refusal))
	fmt.Println(sent.Code())
	for _, detail := range sent.Details() {
		switch detail := detail.(type) {
		case *errdetails.QuotaFailure:
			violation := detail.GetViolations()[0]
			fmt.Println(violation.GetSubject(), violation.GetQuotaId(), violation.GetQuotaValue())
		case *errdetails.RetryInfo:
			fmt.Println("retry in", detail.GetRetryDelay().AsDuration())
		}
	}
	// Output:
	// ResourceExhausted
	// tenant:acme creates 60
	// retry in 12s
}
