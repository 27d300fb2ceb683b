package rediscaps

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps/internal/httpwatch"
	"github.com/rediscaps/rediscaps/internal/quota"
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
	op, start := OpReserve, l.quota.Now()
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
// be over when it returns. So timeout middleware goes outside this one: inside,
// [http.TimeoutHandler] returns while the handler still runs, which gives back
// the slot of a create that may yet land.
//
// A handler that returns with nothing written after its request's context has
// ended, as when the client hangs up, counts as failed. That is safe even if it
// did create something, since only a recount frees the slot.
//
// The handler's request has the context that [CountLimiter.Report] needs, and
// that is cancelled if a concurrent limit's slot cannot be kept.
//
// A request that is refused or cannot be decided goes to the ErrorHandler, and
// the handler never runs. If windows, sliding limits or budgets apply, a grant
// has the headers RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset, for
// the one with the least left, also among stacked middlewares. A refusal by such
// a limit has them too. They never describe a Global limit.
//
// Flush, Hijack, Push, CloseNotify and [http.ResponseController] work as they do
// without the middleware. [http.MaxBytesReader] cannot reach the server through
// any wrapper, so the middleware closes an HTTP/1 connection in its place: after
// a 413, and after any other error status if the body was read only in part.
func (l *CountLimiter) Middleware(requestOf RequestFunc) func(http.Handler) http.Handler {
	return l.core.middleware(requestOf, func(w http.ResponseWriter, r *http.Request, req Request, next http.Handler) {
		work, err := l.begin(r.Context(), &req)
		if err != nil {
			setRefusalHeaders(w.Header(), err)
			l.core.cfg.ErrorHandler(w, r, err)
			return
		}
		if window, ok := tightestWindow(work.reservation.holds); ok {
			setRateLimitHeaders(w.Header(), &window)
		}
		_ = work.run(r.Context(), func(ctx context.Context) error {
			status := httpwatch.Serve(ctx, next, w, r, httpwatch.Options{})
			if status >= http.StatusBadRequest {
				return errors.New(http.StatusText(status))
			} else if status != 0 {
				return nil
			}
			if ctx.Err() != nil && r.Context().Err() == nil { // Or the client would get an empty 200.
				l.core.cfg.ErrorHandler(w, r, unavailable(ctx, context.Cause(ctx)))
			}
			return ctx.Err()
		})
	})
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

func tightestWindow(holds []quota.Hold) (tightest Counter, ok bool) {
	for i := range holds {
		h := &holds[i]
		if c := counterOf(h.Target, h.Usage, h.Period); !h.Rule.Shadow && fitsRateLimitHeaders(&c) && (!ok || tighter(&c, &tightest)) {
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

// setRateLimitHeaders keeps those of an outer middleware if its window is tighter.
func setRateLimitHeaders(header http.Header, c *Counter) {
	if remaining := header.Get("RateLimit-Remaining"); remaining != "" {
		left, err := strconv.ParseInt(remaining, 10, 64)
		reset, _ := time.ParseDuration(header.Get("RateLimit-Reset") + "s") // or 0
		// The header was rounded up, which must not decide a tie.
		if err == nil && tighter(&Counter{Max: left, ResetsIn: reset - time.Second}, c) {
			return
		}
	}
	header.Set("RateLimit-Limit", strconv.FormatInt(c.Max, 10))
	header.Set("RateLimit-Remaining", strconv.FormatInt(c.Available(), 10))
	header.Set("RateLimit-Reset", wholeSeconds(c.ResetsIn))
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
