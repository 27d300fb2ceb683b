// Package kuadrant serves Kuadrant's rate-limit service, which adds to Envoy's: a check
// and a report as separate calls, and reservations.
//
// Its few messages are described in schema.go and read by reflection, so the build needs no protoc.
package kuadrant

import (
	"context"
	"time"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/rediscaps/rediscaps/server/internal/rls"
)

// ServiceName is the service's full name.
const ServiceName = protoPackage + ".RateLimitService"

// ReserveRequest asks to hold an amount.
type ReserveRequest struct {
	Domain      string
	Descriptors []*rls.Descriptor
	Amount      uint64
	TTL         time.Duration // 0 if none was given
}

// ReserveResponse says what is held.
type ReserveResponse struct {
	Code   rlsv3.RateLimitResponse_Code
	ID     string
	Amount uint64
}

// CommitRequest says what was really used.
type CommitRequest struct {
	Domain      string
	Descriptors []*rls.Descriptor
	ID          string
	Amount      uint64
}

// Service has a function for each method. Their errors go through [rls.Status].
type Service struct {
	Check, Report rls.Decider
	Reserve       func(context.Context, ReserveRequest) (ReserveResponse, error)
	Commit        func(context.Context, CommitRequest) (released bool, _ error)
}

// Register adds the service to server.
func Register(server grpc.ServiceRegistrar, s Service) {
	envoys := func() *rlsv3.RateLimitRequest { return new(rlsv3.RateLimitRequest) }
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: ServiceName,
		Metadata:    protoPath,
		Methods: []grpc.MethodDesc{
			method("CheckRateLimit", envoys, s.Check.ShouldRateLimit),
			method("Report", envoys, s.Report.ShouldRateLimit),
			method("Reserve", func() *dynamicpb.Message { return newMessage("ReserveRequest") }, s.reserve),
			method("Commit", func() *dynamicpb.Message { return newMessage("CommitRequest") }, s.commit),
		},
	}, nil)
}

func method[In, Out proto.Message](name string, empty func() In, handle func(context.Context, In) (Out, error)) grpc.MethodDesc {
	info := &grpc.UnaryServerInfo{FullMethod: "/" + ServiceName + "/" + name}
	return grpc.MethodDesc{
		MethodName: name,
		Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			in := empty()
			if err := decode(in); err != nil {
				return nil, err
			} else if intercept == nil {
				return handle(ctx, in)
			}
			return intercept(ctx, in, info, func(ctx context.Context, _ any) (any, error) { return handle(ctx, in) })
		},
	}
}

func (s Service) reserve(ctx context.Context, in *dynamicpb.Message) (*dynamicpb.Message, error) {
	ttl := get(in, "ttl").Message()
	duration := &durationpb.Duration{Seconds: get(ttl, "seconds").Int(), Nanos: int32(get(ttl, "nanos").Int())} //nolint:gosec // it is an int32
	held, err := s.Reserve(ctx, ReserveRequest{
		Domain: get(in, "domain").String(), Descriptors: descriptorsOf(in), Amount: get(in, "amount").Uint(), TTL: duration.AsDuration(),
	})
	if err != nil {
		return nil, rls.Status(err)
	}
	out := newMessage("ReserveResponse")
	set(out, "code", protoreflect.ValueOfEnum(held.Code.Number()))
	set(out, "reservation_id", protoreflect.ValueOfString(held.ID))
	set(out, "reserved_amount", protoreflect.ValueOfUint64(held.Amount))
	return out, nil
}

func (s Service) commit(ctx context.Context, in *dynamicpb.Message) (*dynamicpb.Message, error) {
	released, err := s.Commit(ctx, CommitRequest{
		Domain: get(in, "domain").String(), Descriptors: descriptorsOf(in),
		ID: get(in, "reservation_id").String(), Amount: get(in, "actual_amount").Uint(),
	})
	if err != nil {
		return nil, rls.Status(err)
	}
	out := newMessage("CommitResponse")
	set(out, "reservation_released", protoreflect.ValueOfBool(released))
	return out, nil
}

func descriptorsOf(in protoreflect.Message) []*rls.Descriptor {
	list := get(in, "descriptors").List()
	descriptors := make([]*rls.Descriptor, list.Len())
	for i := range descriptors {
		descriptors[i] = new(rls.Descriptor)
		entries := get(list.Get(i).Message(), "entries").List()
		for j := range entries.Len() {
			entry := entries.Get(j).Message()
			descriptors[i].Entries = append(descriptors[i].Entries,
				&commonv3.RateLimitDescriptor_Entry{Key: get(entry, "key").String(), Value: get(entry, "value").String()})
		}
	}
	return descriptors
}

func newMessage(name protoreflect.Name) *dynamicpb.Message {
	return dynamicpb.NewMessage(Schema.Messages().ByName(name))
}

func get(m protoreflect.Message, name protoreflect.Name) protoreflect.Value {
	return m.Get(m.Descriptor().Fields().ByName(name))
}

func set(m protoreflect.Message, name protoreflect.Name, value protoreflect.Value) {
	m.Set(m.Descriptor().Fields().ByName(name), value)
}
