// Package capsgrpc applies rediscaps limits to the unary methods of a gRPC
// server.
//
// Make a [Rule] for each method with [Count] or [Size], and give the rules to
// [UnaryServerInterceptor]. A handler that calls a limiter itself, as one for a
// stream or an upsert must, passes the result through [Error].
//
// # grpc-gateway
//
// A gateway that is registered with a generated RegisterXHandlerServer calls the
// service's methods directly. No interceptor runs, so its requests are not limited
// at all. Register it with RegisterXHandlerFromEndpoint or RegisterXHandler, which
// go through the gRPC server, or call the limiter in the methods themselves.
package capsgrpc
