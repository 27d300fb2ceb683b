// Package capsotel records what rediscaps stores do as OpenTelemetry metrics and
// span events. Give the result of [NewObserver] to each store as its Observer.
//
// # Metrics
//
//	rediscaps.decisions           answers to Reserve, Do, Spend, Grow, Middleware and size checks
//	rediscaps.operation.duration  how long operations took, in seconds
//	rediscaps.failures            operations of any kind that failed
//	rediscaps.fallbacks           operations that went on without Redis
//	rediscaps.overruns            commits that may have passed a limit
//	rediscaps.recounts            runs of Counter and MaxFunc, to store their results
//	rediscaps.recount.drift       how far recounts were from what Redis expected
//	rediscaps.cache.lookups       cache entries that were looked up
//	rediscaps.budget.spent        what budgets were really charged, in each limit's unit
//	rediscaps.refunded            the charges that Refund took back, in each limit's unit
//	rediscaps.duplicates          requests whose ID was running or had been charged
//	rediscaps.prefetch.reserved   what Prefetch reserved in blocks, drawn or not
//
// Each has the attributes rediscaps.store, rediscaps.namespace, rediscaps.name
// (of the limit or cache), rediscaps.op and rediscaps.outcome. A failure adds
// error.type, a shadow limit rediscaps.shadow, and drift rediscaps.direction.
//
// A grant is counted and timed once for each limit charged, and a refusal once,
// for the limit that refused. So select one rediscaps.name to count requests. A
// fallback is neither timed nor a decision: the decision follows it. A notice
// ([rediscaps.OpNotice]) is in no metric, so log it with [rediscaps.SlogObserver].
//
// A budget's estimate is in no metric: rediscaps.budget.spent has what was reported
// or committed. It is not a bill, since it misses a settlement whose reply was lost.
// Usage that never reached Redis is a failure with the op "settle". Taking a block
// for Prefetch is no decision, but each request that draws from it is.
//
// A request's ID is in no metric. Record is no decision, and adds to
// rediscaps.budget.spent, which a refund does not lower. Resume is a decision only
// if it is refused.
//
// A caller that hung up is a failure with the error.type "canceled", and a bad
// request or an unknown tenant or ID one with "invalid". Leave both out of alerts.
//
// # The limit of 2,000 series
//
// By default OpenTelemetry's Go SDK keeps 2,000 series for each metric. It adds
// what would start a further series to one that has the single attribute
// otel.metric.overflow. Totals stay right, but a query by name, outcome or tenant
// misses those events, so an alert on the first refusal of a limit may never fire.
// With a cumulative reader such as Prometheus's, that lasts until a restart.
//
// rediscaps.operation.duration fills first, with a series for each name, op and
// outcome that occurs. A limit that has granted, refused, committed and recounted
// has four. [Config.TenantAttribute] multiplies that by the tenants, so 500 are
// enough. Raise the limit with the SDK's WithCardinalityLimit option.
//
// # Spans
//
// Each event is added to the span of its context, if that is recording, under a
// name such as "rediscaps.reserve". Besides the attributes above it has the
// tenant, the numbers, a budget's rediscaps.period_end, rediscaps.concurrent for a
// concurrent limit, any rediscaps.id, and any error's text. The span's status is left alone.
//
// A tenant, an ID or an error's text that is not UTF-8, or begins with a double quote,
// is recorded as a quoted Go string, since exporters accept only UTF-8.
package capsotel
