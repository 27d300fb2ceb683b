package kuadrant

import (
	"fmt"
	"strings"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/rediscaps/rediscaps/server/internal/rls"
)

const (
	protoPackage = "kuadrant.service.ratelimit.v1"
	protoPath    = "kuadrant/service/ratelimit/v1/rls.proto"
)

// Schema describes the service. It is in the global registry, where reflection looks.
var Schema = registerSchema()

func registerSchema() protoreflect.FileDescriptor {
	file, err := protodesc.NewFile(schema(), protoregistry.GlobalFiles)
	if err == nil {
		err = protoregistry.GlobalFiles.RegisterFile(file)
	}
	if err != nil {
		panic(fmt.Sprintf("kuadrant: the schema is not valid: %v", err))
	}
	return file
}

type field = descriptorpb.FieldDescriptorProto

func schema() *descriptorpb.FileDescriptorProto {
	var (
		request    = new(rlsv3.RateLimitRequest).ProtoReflect().Descriptor()
		response   = new(rlsv3.RateLimitResponse).ProtoReflect().Descriptor()
		descriptor = new(rls.Descriptor).ProtoReflect().Descriptor()
		duration   = new(durationpb.Duration).ProtoReflect().Descriptor()
	)
	text := func(name string) *field { return scalar(name, descriptorpb.FieldDescriptorProto_TYPE_STRING) }
	amount := func(name string) *field { return scalar(name, descriptorpb.FieldDescriptorProto_TYPE_UINT64) }
	descriptors := func() *field {
		f := typed("descriptors", descriptor)
		f.Label = descriptorpb.FieldDescriptorProto_LABEL_REPEATED.Enum()
		return f
	}
	return &descriptorpb.FileDescriptorProto{
		Name: new(protoPath), Package: new(protoPackage), Syntax: new("proto3"),
		Dependency: []string{request.ParentFile().Path(), descriptor.ParentFile().Path(), duration.ParentFile().Path()},
		MessageType: []*descriptorpb.DescriptorProto{
			message("ReserveRequest", text("domain"), descriptors(), amount("amount"), typed("ttl", duration)),
			message("ReserveResponse", typed("code", rlsv3.RateLimitResponse_OK.Descriptor()), text("reservation_id"), amount("reserved_amount")),
			message("CommitRequest", text("domain"), descriptors(), text("reservation_id"), amount("actual_amount")),
			message("CommitResponse", scalar("reservation_released", descriptorpb.FieldDescriptorProto_TYPE_BOOL)),
		},
		Service: []*descriptorpb.ServiceDescriptorProto{{
			Name: new("RateLimitService"),
			Method: []*descriptorpb.MethodDescriptorProto{
				rpc("CheckRateLimit", request.FullName(), response.FullName()),
				rpc("Report", request.FullName(), response.FullName()),
				rpc("Reserve", protoPackage+".ReserveRequest", protoPackage+".ReserveResponse"),
				rpc("Commit", protoPackage+".CommitRequest", protoPackage+".CommitResponse"),
			},
		}},
	}
}

// message numbers its fields from 1.
func message(name string, fields ...*field) *descriptorpb.DescriptorProto {
	var number int32
	for _, f := range fields {
		number++
		f.Number = new(number)
	}
	return &descriptorpb.DescriptorProto{Name: &name, Field: fields}
}

func scalar(name string, kind descriptorpb.FieldDescriptorProto_Type) *field {
	return &field{Name: &name, JsonName: new(camelCase(name)), Type: &kind, Label: descriptorpb.FieldDescriptorProto_LABEL_OPTIONAL.Enum()}
}

func camelCase(name string) string {
	words := strings.Split(name, "_")
	for i, word := range words[1:] {
		words[i+1] = strings.ToUpper(word[:1]) + word[1:]
	}
	return strings.Join(words, "")
}

// typed returns a field of a message or an enum.
func typed(name string, of protoreflect.Descriptor) *field {
	f := scalar(name, descriptorpb.FieldDescriptorProto_TYPE_MESSAGE)
	if _, isEnum := of.(protoreflect.EnumDescriptor); isEnum {
		f.Type = descriptorpb.FieldDescriptorProto_TYPE_ENUM.Enum()
	}
	f.TypeName = new("." + string(of.FullName()))
	return f
}

func rpc(name string, in, out protoreflect.FullName) *descriptorpb.MethodDescriptorProto {
	return &descriptorpb.MethodDescriptorProto{Name: &name, InputType: new("." + string(in)), OutputType: new("." + string(out))}
}
