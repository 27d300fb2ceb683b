package httpwatch

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
)

// writer notes the status of a response, and can put another response in its
// place. It has every optional interface of the server's writers, since routers
// such as gin assert them unchecked. One that the real writer lacks fails with
// [http.ErrNotSupported].
type writer struct {
	http.ResponseWriter
	request  *http.Request
	options  Options
	body     watchedBody
	status   int // 0 until the response has begun
	replaced bool
}

// begin reports whether the handler's response is to be sent.
func (w *writer) begin(status int) bool {
	if w.status == 0 {
		w.status = status
		w.replaced = w.options.Replace != nil && w.options.Replace()
		if w.options.Header != nil {
			w.options.Header(w.Header())
		}
		if w.request.ProtoMajor == 1 && w.gaveUpOnBody() {
			w.Header().Set("Connection", "close")
		}
	}
	return !w.replaced
}

// gaveUpOnBody stands in for the signal of [http.MaxBytesReader], which is an
// unexported method that no wrapper can have. Without it the server would wait
// for the rest of the body before it answered.
func (w *writer) gaveUpOnBody() bool {
	return w.status == http.StatusRequestEntityTooLarge || w.status >= http.StatusBadRequest && w.body.partlyRead.Load()
}

func (w *writer) WriteHeader(status int) {
	interim := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if interim && !w.replaced || !interim && w.begin(status) {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *writer) Write(p []byte) (int, error) {
	if !w.begin(http.StatusOK) {
		return len(p), nil
	}
	return w.ResponseWriter.Write(p)
}

// ReadFrom keeps the server's sendfile. Until the response has begun the copy
// goes through Write, since a source that fails at once begins nothing.
func (w *writer) ReadFrom(r io.Reader) (int64, error) {
	if w.status == 0 || w.replaced {
		return io.Copy(struct{ io.Writer }{w}, r)
	}
	return io.Copy(w.ResponseWriter, r)
}

func (w *writer) Flush() { _ = w.FlushError() }

func (w *writer) FlushError() error {
	before := w.status
	sent := w.begin(http.StatusOK)
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if sent && errors.Is(err, http.ErrNotSupported) {
		w.status = before // Nothing went out, so the status is still open.
	}
	return err
}

func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil && w.status == 0 {
		w.status = http.StatusSwitchingProtocols
	}
	if err == nil && w.options.Socket != nil {
		conn = w.options.Socket.follow(conn)
	}
	return conn, buffered, err
}

func (w *writer) Push(target string, options *http.PushOptions) error {
	if pusher, ok := w.ResponseWriter.(http.Pusher); ok {
		return pusher.Push(target, options)
	}
	return http.ErrNotSupported
}

// CloseNotify has no way to fail, so the request's context stands in for a real
// writer that lacks it.
func (w *writer) CloseNotify() <-chan bool {
	if notifier, ok := w.ResponseWriter.(interface{ CloseNotify() <-chan bool }); ok {
		return notifier.CloseNotify()
	}
	gone := make(chan bool, 1)
	context.AfterFunc(w.request.Context(), func() { gone <- true })
	return gone
}

// Unwrap is for [http.ResponseController].
func (w *writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }
