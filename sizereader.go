package rediscaps

import (
	"context"
	"errors"
	"io"
	"sync/atomic"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Reader returns a reader that counts the bytes really read from r, in constant
// memory. A stream of exactly the limit ends with io.EOF. One byte more gives a
// [*SizeError], then and on every later read, so nothing is cut short silently.
//
// Before it refuses, the reader looks whether the limit has been raised, under
// ctx. The observer gets the decision when the stream ends or is refused.
func (l *SizeLimiter) Reader(ctx context.Context, req Request, r io.Reader) (io.Reader, error) {
	if r == nil {
		return nil, configErrorf("Reader's source is nil")
	}
	limited, err := l.newReader(ctx, req, r, -1)
	if err != nil {
		return nil, err
	}
	return limited, nil
}

// newReader refuses at once a declared size that is too large. A negative one
// is unknown.
func (l *SizeLimiter) newReader(ctx context.Context, req Request, source io.Reader, declared int64) (*sizeReader, error) {
	r, start := &sizeReader{source: source}, l.core.engine.Now()
	r.reload = func(size int64) error {
		readings, err := l.limits(ctx, OpCheck, req, size)
		if err != nil {
			return err
		}
		r.readings, r.max = readings, largestSize(readings)
		return nil
	}
	r.judge = func(size int64) error { return l.judge(ctx, start, r.readings, size) }

	if err := r.reload(max(0, declared)); err != nil {
		return nil, err
	}
	if declared < 0 {
		return r, nil
	}
	r.judged = true
	return r, r.judge(declared)
}

type sizeReader struct {
	source io.Reader
	reload func(size int64) error
	judge  func(size int64) error

	readings []store.Part
	max      int64
	read     int64
	judged   bool // the observer has been told of a grant

	// refused is atomic because a handler may read in another goroutine.
	refused atomic.Pointer[error]
}

func (r *sizeReader) refusal() error {
	if err := r.refused.Load(); err != nil {
		return *err
	}
	return nil
}

func (r *sizeReader) Read(p []byte) (int, error) {
	if err := r.refusal(); err != nil {
		return 0, err
	}
	// One byte past the limit tells a stream that ends there from a longer one.
	room := r.max - r.read
	if int64(len(p)) > room {
		p = p[:room+1]
	}
	n, err := r.source.Read(p)
	if r.read += int64(n); r.read > r.max {
		_ = r.reload(r.read) // If that fails, the limit that it has stands.
	}
	if r.read > r.max {
		refusal := r.judge(r.read)
		r.refused.Store(&refusal)
		return n - 1, refusal
	}
	if errors.Is(err, io.EOF) && !r.judged {
		r.judged = true
		_ = r.judge(r.read) // It is within the limit.
	}
	return n, err
}

type limitedBody struct {
	*sizeReader
	io.Closer
}

// Read gives no bytes along with a refusal. With them a decoder could finish,
// and its handler create something, though the client is about to get a 413.
func (b limitedBody) Read(p []byte) (int, error) {
	n, err := b.sizeReader.Read(p)
	if refusal := b.refusal(); refusal != nil {
		return 0, refusal
	}
	return n, err
}
