// Package capsgrpc applies rediscaps limits to the unary methods of a gRPC
// server.
//
// Make a [Rule] for each method with [Count] or [Size], and give the rules to
// [UnaryServerInterceptor]. A handler that calls a limiter itself, as one for a
// stream or an upsert must, passes the result through [Error].
package capsgrpc
