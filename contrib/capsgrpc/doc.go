// Package capsgrpc applies rediscaps limits to the methods of a gRPC server.
//
// Make a [Rule] for each unary method with [Count] or [Size], and give the rules
// to [UnaryServerInterceptor]. For streams there are [CountStream] and
// [StreamServerInterceptor]. A handler that calls a limiter itself, as one for an
// upsert must, passes the result through [Error].
//
// # grpc-gateway
//
// A gateway that is registered with a generated RegisterXHandlerServer calls the
// service's methods directly. No interceptor runs, so its requests are not limited
// at all. Register it with RegisterXHandlerFromEndpoint or RegisterXHandler, which
// go through the gRPC server, or call the limiter in the methods themselves.
package capsgrpc
