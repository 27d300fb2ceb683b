// Package httpwatch runs an HTTP handler for a middleware that must know how it
// answered, or answer in its place. The handler and the middleware around it
// should notice as little of that as possible.
package httpwatch

import (
	"context"
	"io"
	"net/http"
	"regexp"
	"sync/atomic"
)

// Options change what the handler reads and what the client gets.
type Options struct {
	// Body, if set, takes the place of the request's.
	Body io.ReadCloser

	// Replace, if set, is called as the response begins, and reports whether it
	// has written one of its own. The handler's is then dropped.
	Replace func() bool

	// Header, if set, has the last word on the header of the final response.
	Header func(http.Header)

	// Socket, if set, follows the connection if the handler hijacks it.
	Socket *Socket
}

// Serve calls next with a copy of r that has the context ctx. It returns the
// status that next wrote, or 0 if it wrote nothing.
func Serve(ctx context.Context, next http.Handler, w http.ResponseWriter, r *http.Request, options Options) (status int) {
	watched := &writer{ResponseWriter: w, request: r, options: options}
	// A copy, because the server looks at the type of its own request's Body.
	inner := r.WithContext(ctx)
	defer func() {
		copyBack(r, inner)
		if watched.status == 0 && options.Header != nil { // After a panic, outer middleware may answer.
			options.Header(w.Header())
		}
	}()
	if options.Body != nil {
		inner.Body = options.Body
	}
	if inner.Body != nil && inner.Body != http.NoBody {
		watched.body.ReadCloser = inner.Body
		inner.Body = &watched.body
	}
	next.ServeHTTP(watched, inner)
	status = watched.status
	watched.begin(http.StatusOK) // Replace gets its turn if next wrote nothing.
	return status
}

// wildcard finds the names in a ServeMux pattern such as "/files/{owner}/{path...}".
var wildcard = regexp.MustCompile(`\{([^{}.$]+)`)

// copyBack gives r what a ServeMux and the form parsers have set on its copy,
// for outer middleware to read.
func copyBack(r, inner *http.Request) {
	if inner.Pattern != r.Pattern {
		r.Pattern = inner.Pattern
		for _, match := range wildcard.FindAllStringSubmatch(inner.Pattern, -1) {
			r.SetPathValue(match[1], inner.PathValue(match[1]))
		}
	}
	if r.PostForm == nil && inner.PostForm != nil {
		r.Form, r.PostForm = inner.Form, inner.PostForm
	}
	// The server cleans up only the request that it made.
	if form := inner.MultipartForm; form != nil && form != r.MultipartForm {
		_ = form.RemoveAll()
	}
}

type watchedBody struct {
	io.ReadCloser
	partlyRead atomic.Bool // A handler may read in another goroutine.
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.partlyRead.Store(err == nil)
	return n, err
}
