package rediscaps

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps/internal/httpwatch"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// RequestFunc says whose request an HTTP request is, and for how much. Its error
// goes to the ErrorHandler: give it a status with [WithStatus], or it is a 500.
type RequestFunc func(*http.Request) (Request, error)

// middleware calls serve for the requests whose Request is known.
func (l *limiter) middleware(
	of RequestFunc, serve func(http.ResponseWriter, *http.Request, Request, http.Handler),
) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if req, ok := l.requestOf(w, r, of); ok {
				serve(w, r, req, next)
			}
		})
	}
}

// requestOf returns r's Request, or else answers r itself.
func (l *limiter) requestOf(w http.ResponseWriter, r *http.Request, of RequestFunc) (Request, bool) {
	if of == nil {
		l.cfg.ErrorHandler(w, r, configErrorf("Middleware's RequestFunc is nil"))
		return Request{}, false
	}
	op, start := OpReserve, l.engine.Now()
	if l.observer.store == StoreSize {
		op = OpCheck
	}
	req, err := of(r)
	if err != nil {
		l.observe(r.Context(), quota.Event{Op: quota.Op(op), Start: start, Err: err})
		l.cfg.ErrorHandler(w, r, err)
	}
	return req, err == nil
}

// Middleware wraps a create handler as [CountLimiter.Do] wraps a function, with
// a status below 400 as success. The handler's whole database transaction must
// be over when it returns, so timeout middleware goes outside this one. The
// handler's request has the context that [CountLimiter.Report] needs, and that
// is cancelled if a concurrent limit's slot cannot be kept.
//
// The client has hung up if the handler fails or writes nothing after its
// request's context has ended, or panics with [http.ErrAbortHandler]. A budget
// is then charged the report, or else the estimate. A cap keeps its slot for a
// tenth of the Lease, since the write may still land. It also does so after the
// statuses that leave a write in doubt: 408, 499, 502, 503 and 504.
//
// Under a concurrent limit or a budget, the work of a handler that hijacks its
// connection lasts until that connection is closed, also after the handler has
// returned. It is closed for the handler if the slot cannot be kept. Hijack then
// returns a wrapper, whose method NetConn gives the server's own connection.
//
// A request that is refused or cannot be decided goes to the ErrorHandler, and
// the handler never runs. If windows, sliding limits or budgets apply, the final
// response has RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset, as in
// draft 06 of the IETF's RateLimit header fields. They come once each, for the
// limit with the least left, also among stacked middlewares and a proxied
// upstream. They never describe a Global limit, and are not added to what a
// handler writes to a hijacked connection.
//
// Flush, Hijack, Push, CloseNotify and [http.ResponseController] work as they do
// without the middleware. [http.MaxBytesReader] cannot reach the server through
// any wrapper, so the middleware closes an HTTP/1 connection in its place: after
// a 413, and after any other error status if the body was read only in part.
func (l *CountLimiter) Middleware(requestOf RequestFunc) func(http.Handler) http.Handler {
	return l.core.middleware(requestOf, l.serve)
}

func (l *CountLimiter) serve(w http.ResponseWriter, r *http.Request, req Request, next http.Handler) {
	work, err := l.begin(r.Context(), &req)
	if err != nil {
		setRefusalHeaders(w.Header(), err)
		l.core.cfg.ErrorHandler(w, r, err)
		return
	}
	var (
		options   httpwatch.Options
		slotsLost func()
	)
	if window, ok := tightestWindow(work.reservation.grant.Parts()); ok {
		options.Header = func(header http.Header) { setRateLimitHeaders(header, &window) }
	}
	if slices.ContainsFunc(work.reservation.grant.Parts(), func(p store.Part) bool { return p.Rule.Kind.Slots || p.Rule.Kind.Periodic }) {
		options.Socket = new(httpwatch.Socket)
		slotsLost = options.Socket.Revoke
	}

	ctx, failure := work.start(r.Context(), slotsLost), errPanicked
	defer func() {
		cause := recover()
		if err, _ := cause.(error); errors.Is(err, http.ErrAbortHandler) {
			failure = errHungUp
		}
		options.Socket.AfterClose(func() { work.end(r.Context(), failure) })
		if cause != nil {
			panic(cause)
		}
	}()
	switch status := httpwatch.Serve(ctx, next, w, r, options); {
	case status != 0:
		failure = failureOf(status)
	case r.Context().Err() != nil:
		failure = errHungUp
	default:
		if failure = ctx.Err(); failure != nil { // Or the client would get an empty 200.
			l.core.cfg.ErrorHandler(w, r, unavailable(ctx, context.Cause(ctx)))
		}
	}
}

var errErrorStatus = errors.New("the handler answered with an error")

// failureOf returns what a create would have returned where a handler wrote status.
func failureOf(status int) error {
	switch status {
	case http.StatusRequestTimeout, statusClientClosedRequest,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return context.DeadlineExceeded // Proxies and http.TimeoutHandler answer so when they stop waiting.
	}
	if status >= http.StatusBadRequest {
		return errErrorStatus
	}
	return nil
}

// fitsRateLimitHeaders reports whether the counter resets with time. It is false
// for a Global limit, whose numbers would reveal other tenants' usage.
func fitsRateLimitHeaders(c *Counter) bool {
	return (c.Window > 0 || !c.PeriodEnd.IsZero()) && c.Max != Unlimited && c.Key.Tenant != ""
}

// tighter reports whether a has less left than b, or as much for longer.
func tighter(a, b *Counter) bool {
	return a.Available() < b.Available() || a.Available() == b.Available() && a.ResetsIn > b.ResetsIn
}

func tightestWindow(parts []store.Part) (tightest Counter, ok bool) {
	for i := range parts {
		if c := counterOf(&parts[i]); !parts[i].Rule.Shadow && fitsRateLimitHeaders(&c) && (!ok || tighter(&c, &tightest)) {
			tightest, ok = c, true
		}
	}
	return tightest, ok
}

// setRefusalHeaders sets the RateLimit headers if err is a refusal that they can describe.
func setRefusalHeaders(header http.Header, err error) {
	refusal, ok := errors.AsType[*LimitError](err)
	if !ok || errors.Is(err, ErrUnavailable) || !fitsRateLimitHeaders(&refusal.Counter) {
		return // Inside an ErrUnavailable, a refusal is a callback's and not this request's.
	}
	c := refusal.Counter
	if refusal.RetryAfter > 0 {
		// A sliding limit may free too little at first, and the two headers must agree.
		c.ResetsIn = refusal.RetryAfter
	}
	setRateLimitHeaders(header, &c)
}

// setRateLimitHeaders leaves one value of each: for c, or for a tighter limit that
// another middleware or an upstream has described in full.
func setRateLimitHeaders(header http.Header, c *Counter) {
	limit, remaining, reset := strconv.FormatInt(c.Max, 10), strconv.FormatInt(c.Available(), 10), wholeSeconds(c.ResetsIn)
	limits, remainders, resets := header.Values("RateLimit-Limit"), header.Values("RateLimit-Remaining"), header.Values("RateLimit-Reset")
	for i := range min(len(limits), len(remainders), len(resets)) {
		left, err := strconv.ParseInt(remainders[i], 10, 64)
		resetsIn, _ := time.ParseDuration(resets[i] + "s") // or 0
		// The header was rounded up, which must not decide a tie.
		if other := (&Counter{Max: left, ResetsIn: resetsIn - time.Second}); err == nil && left >= 0 && tighter(other, c) {
			c, limit, remaining, reset = other, limits[i], remainders[i], resets[i]
		}
	}
	header.Set("RateLimit-Limit", limit)
	header.Set("RateLimit-Remaining", remaining)
	header.Set("RateLimit-Reset", reset)
}

// Middleware limits the size of request bodies.
//
// A declared Content-Length over the limit is refused before the handler runs,
// and before "100 Continue" invites the body. Any other body is counted as the
// handler reads it. Once it passes the limit, reads fail with a [*SizeError],
// and the ErrorHandler's 413 takes the place of whatever response the handler
// then begins. The bytes counted are those on the wire, with any multipart
// framing and before any decompression.
func (l *SizeLimiter) Middleware(requestOf RequestFunc) func(http.Handler) http.Handler {
	return l.core.middleware(requestOf, func(w http.ResponseWriter, r *http.Request, req Request, next http.Handler) {
		body, err := l.newReader(r.Context(), req, r.Body, r.ContentLength)
		if err != nil {
			l.core.cfg.ErrorHandler(w, r, err)
			return
		}
		if r.Body == nil || r.Body == http.NoBody {
			next.ServeHTTP(w, r)
			return
		}
		l.serveLimited(w, r, body, next)
	})
}

func (l *SizeLimiter) serveLimited(w http.ResponseWriter, r *http.Request, body *sizeReader, next http.Handler) {
	headerBefore := w.Header().Clone()
	replace := func() bool {
		err := body.refusal()
		if err != nil {
			clear(w.Header()) // They describe the response that is dropped.
			maps.Copy(w.Header(), headerBefore)
			if r.ProtoMajor == 1 {
				// Or the server waits for more of the body before it answers.
				w.Header().Set("Connection", "close")
			}
			l.core.cfg.ErrorHandler(w, r, err)
		}
		return err != nil
	}
	httpwatch.Serve(r.Context(), next, w, r, httpwatch.Options{Body: limitedBody{sizeReader: body, Closer: r.Body}, Replace: replace})
}
