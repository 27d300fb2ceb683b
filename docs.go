// Package rediscaps has Redis-backed stores for multi-tenant services.
//
//   - [CountLimiter] caps how many entities a tenant may have.
//   - [SizeLimiter] caps how large one entity may be.
//   - [HashStore] caches entities.
//
// A cap is exact: however many processes race, no tenant gets more than its
// limit. And it heals itself, because your database stays the source of truth
// and Redis only saves asking it each time.
//
// # The model
//
// A [Limit] is a definition, such as "100 projects", in a [Namespace]. It can
// apply only under conditions, be split by variables such as the user, be shared
// by all tenants, or count what is admitted in a window of time. Each tenant,
// and each set of variables' values, has its own [Counter], named by a [Key].
//
// A [Request], made by [For], says who asks, for how much, and with which
// attributes. It is charged to all the limits that apply, or to none.
//
// Two callbacks connect a limiter to your database. The [CounterFunc] says how
// much exists, and the optional [MaxFunc] says what a tenant's plan allows.
//
// # The three cases of a create
//
// Wrap each create in [CountLimiter.Do] or [CountLimiter.Middleware]:
//
//   - Unlimited: the create runs, and Counter is not called.
//   - Below the limit: an atomic script takes a slot, and the create runs. If it
//     fails, the slot comes back.
//   - At the limit: the create never runs, and the error is a [*LimitError],
//     which is a 402 over HTTP.
//
// After a delete, call [CountLimiter.Release].
//
// Counter is called when Redis has no count, when the count is older than
// RefreshEvery, and before a refusal that a recount could change, by one process
// at a time. Only such a recount frees a slot, so no mistake on the delete path
// can admit too many.
//
// # What the guarantee needs
//
// Counter reads the primary database. Every create goes through the limiter.
// And when a create returns, its write has either landed or never will, so its
// whole transaction goes inside.
//
// # Failing closed
//
// While Redis is down, Counter decides, unless RequireRedis is set. If Counter
// fails too, the error is [ErrUnavailable], a 503, and the create does not run.
// An outage is never reported as a refusal. Nothing fails open by accident
// either: a missing attribute or a negative limit is an [ErrConfig].
//
// If Redis loses its data, the creates then in flight can take a tenant past its
// limit. Each of those is checked at its commit, and reported as [ErrOverrun].
// Do and Middleware never return that error: they tell the observer. To undo
// such a create, use the hard-cap recipe in the example of [CountLimiter.Reserve].
//
// [StatusCode] and [WriteError] turn these errors into HTTP responses. An
// observer, such as [SlogObserver], is told of every [Event].
//
// # Testing
//
// Package [github.com/rediscaps/rediscaps/capstest] has an in-memory Redis
// with a clock and an outage switch, and a fake table with a truthful Counter.
package rediscaps
