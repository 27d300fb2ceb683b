package rediscaps

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
)

// watchedWriter notes the status of a response, and can put another response in
// its place. Flush, Hijack and [http.ResponseController] reach the real writer.
// It is no Pusher or CloseNotifier, and it is always a Hijacker, whose Hijack
// fails if the real writer is none.
type watchedWriter struct {
	http.ResponseWriter
	status int // 0 until the response has begun

	// replace, if set, is asked as the response begins, and reports whether it
	// has written one of its own. The handler's is then dropped.
	replace  func() bool
	replaced bool
}

// begin reports whether the handler's response is to be sent.
func (w *watchedWriter) begin(status int) bool {
	if w.status == 0 {
		w.status = status
		w.replaced = w.replace != nil && w.replace()
	}
	return !w.replaced
}

func (w *watchedWriter) WriteHeader(status int) {
	interim := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if interim && !w.replaced || !interim && w.begin(status) {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *watchedWriter) Write(p []byte) (int, error) {
	if !w.begin(http.StatusOK) {
		return len(p), nil
	}
	return w.ResponseWriter.Write(p)
}

// ReadFrom keeps the server's sendfile. Until the response has begun the copy
// goes through Write, since a source that fails at once begins nothing.
func (w *watchedWriter) ReadFrom(r io.Reader) (int64, error) {
	if w.status == 0 || w.replaced {
		return io.Copy(struct{ io.Writer }{w}, r)
	}
	return io.Copy(w.ResponseWriter, r)
}

func (w *watchedWriter) Flush() { _ = w.FlushError() }

func (w *watchedWriter) FlushError() error {
	before := w.status
	sent := w.begin(http.StatusOK)
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if sent && errors.Is(err, http.ErrNotSupported) {
		w.status = before // Nothing went out, so the status is still open.
	}
	return err
}

func (w *watchedWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil && w.status == 0 {
		w.status = http.StatusSwitchingProtocols
	}
	return conn, buffered, err
}

// Unwrap is for [http.ResponseController].
func (w *watchedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
