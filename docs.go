// Package rediscaps enforces the plans of a multi-tenant service, on Redis or in
// one process.
//
//   - [CountLimiter] limits what a tenant may have, run and spend.
//   - [SizeLimiter] limits how large one entity may be.
//   - [HashStore] caches entities.
//
// No tenant passes a limit because processes race, crash or retry. The exceptions
// are under "When something fails" below. Your database stays the source of truth,
// and Redis saves asking it each time.
//
// # Limits and requests
//
// A [Limit] is a definition in a [Namespace]. It is one of five kinds:
//
//	cap         100 projects
//	window      60 requests in a fixed minute
//	sliding     60 requests in any minute
//	concurrent  3 jobs at once
//	budget      a million tokens in a calendar or billing month
//
// A limit can apply only under conditions, be split by variables such as the user,
// or be shared by all tenants. Each tenant, and each set of the variables' values,
// has its own [Counter], named by a [Key].
//
// A [Request], made by [For], says who asks, for how much, and with which
// attributes. It is charged to all the limits that apply, or to none.
//
// Callbacks connect a limiter to your database. A cap needs a [CounterFunc], which
// says how much exists. The others are optional: a [MaxFunc] says what a tenant's
// plan allows, a [SpentFunc] what it has spent, and an [AnchorFunc] when its
// billing period begins.
//
// # Capping what exists
//
// Wrap each create in [CountLimiter.Do] or [CountLimiter.Middleware]:
//
//   - If the tenant is unlimited, the create runs, and Counter is not called.
//   - Below the limit, the limiter takes a slot and the create runs. If the create
//     fails, the slot comes back: after a tenth of the Lease, if it timed out or its
//     caller left, since its write may still land.
//   - At the limit, the create never runs. The error is a [*LimitError], which is a
//     402 over HTTP.
//
// After a delete, call [CountLimiter.Release].
//
// Counter is called when Redis has no count, when the count is getting old, and
// before a refusal that a new count could change. Only such a recount frees a slot,
// so a mistake on the delete path cannot admit too many.
//
// A cap needs three things of you. Counter reads the primary database. Every create
// goes through the limiter. When a create returns, its write has landed or never
// will, so its whole transaction goes inside.
//
// # Metering usage
//
// [CountLimiter.Spend] charges an amount that is known. If it is not known yet,
// give Do an estimate with [Request.NFor], and call [CountLimiter.Report] with what
// the work really used. [Request.Wait] waits for room in place of a refusal.
//
// # Whole tenants
//
// After a change of plan, call [CountLimiter.RefreshTenant]. When a tenant leaves,
// [PurgeTenant] erases its counters and cache entries.
//
// # When something fails
//
// While Redis is down, Counter decides for caps, and processes that race can pass
// one. With RequireRedis the error is [ErrUnavailable], a 503, and the create does
// not run. That is also the result if Counter fails too, and for the other kinds of
// limit unless they are FailOpen. An outage is never reported as a refusal. A
// missing attribute or a negative limit is an [ErrConfig], and never lifts a limit.
//
// If Redis loses data, windows start again. A budget is restored by SpentFunc. Without
// one, processes restore what they saw before a restart or a failover, but not a flush.
// The creates then in flight can pass a cap. Each is checked at its commit, and one
// that may have is reported as [ErrOverrun]. Do and Middleware never return that
// error: they tell the observer. To undo such a create, see the example of
// [CountLimiter.Reserve].
//
// A report is charged in full. So the calls in flight can pass a window or a budget
// by what they use beyond their estimates.
//
// [StatusCode] and [WriteError] turn errors into HTTP responses. An observer, such
// as [SlogObserver], is told of every [Event]. Without one, warnings and errors go to
// [log/slog.Default].
//
// # Without a round trip, or without Redis
//
// With Prefetch in its [CountConfig], a limiter reserves blocks of busy counters
// and decides in memory. [NewLocalCountLimiter] and [NewLocalSizeLimiter] need no
// Redis at all, for a service that is one process.
//
// # Testing
//
// Package [github.com/rediscaps/rediscaps/capstest] has an in-memory Redis
// with a clock and an outage switch, and a fake table with a truthful Counter.
package rediscaps
