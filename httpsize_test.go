package rediscaps_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// upload declares the body's length, and stream does not.
func (s *site) upload(body string) siteReply {
	s.t.Helper()
	return s.send(s.request(strings.NewReader(body)))
}

func (s *site) stream(body string) siteReply {
	s.t.Helper()
	return s.send(s.request(io.MultiReader(strings.NewReader(body))))
}

// firstLine sends the start of a request, and returns the first line of the
// answer while the connection stays open.
func (s *site) firstLine(rest string) string {
	s.t.Helper()
	conn, err := net.Dial("tcp", s.Listener.Addr().String())
	require.NoError(s.t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(rig.Patience)))
	_, err = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: shop\r\n"+rest)
	require.NoError(s.t, err)
	line, err := bufio.NewReader(conn).ReadString('\n')
	require.NoError(s.t, err)
	return strings.TrimSpace(line)
}

func limitingUploads(t *testing.T, most int64, handler http.HandlerFunc) http.Handler {
	return startSizes(rig.NewServer(t), nil, uploadLimit(most)).Middleware(alwaysAcme)(handler)
}

func echoUpload(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, "bad upload", http.StatusBadRequest)
		return
	}
	_, _ = w.Write(body)
}

func TestABodyOfExactlyMaxPassesAndOneMoreIs413(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		web := unstartedSite(t, limitingUploads(t, 5, echoUpload))
		web.EnableHTTP2 = http2
		web.StartTLS()
		for _, send := range []func(string) siteReply{web.upload, web.stream} {
			assert.Equal(t, http.StatusOK, send("").status)
			assert.Equal(t, "12345", send("12345").body)
			refused := send("123456")
			assert.Equal(t, http.StatusRequestEntityTooLarge, refused.status)
			assert.Contains(t, refused.body, `"max":5`)
		}
	}
}

func TestADeclaredLengthIsRefusedBeforeTheHandlerAnd100Continue(t *testing.T) {
	t.Parallel()
	lengths := make(chan int64, 2)
	web := newSite(t, limitingUploads(t, 5, func(w http.ResponseWriter, r *http.Request) {
		lengths <- r.ContentLength
		echoUpload(w, r)
	}))
	const expecting = "Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
	assert.Equal(t, "HTTP/1.1 413 Request Entity Too Large", web.firstLine(fmt.Sprintf(expecting, 6)))
	assert.Equal(t, "HTTP/1.1 100 Continue", web.firstLine(fmt.Sprintf(expecting, 5)))
	assert.EqualValues(t, 5, rig.Receive(t, lengths))
}

func TestThe413DoesNotWaitForTheRestOfAStream(t *testing.T) {
	t.Parallel()
	web := newSite(t, limitingUploads(t, 5, echoUpload))
	assert.Equal(t, "HTTP/1.1 413 Request Entity Too Large", web.firstLine("Transfer-Encoding: chunked\r\n\r\n6\r\n123456\r\n"))
}

func TestThe413TakesThePlaceOfWhateverTheHandlerWrites(t *testing.T) {
	t.Parallel()
	for name, respond := range map[string]func(http.ResponseWriter){
		"nothing": func(http.ResponseWriter) {},
		"500":     func(w http.ResponseWriter) { http.Error(w, "the handler's", http.StatusInternalServerError) },
		"201":     func(w http.ResponseWriter) { w.WriteHeader(http.StatusCreated) },
		"a copy":  func(w http.ResponseWriter) { _, _ = io.CopyN(w, strings.NewReader("the handler's"), 13) },
		"a flush": func(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() },
	} {
		t.Run(name, func(t *testing.T) {
			limited := limitingUploads(t, 5, func(w http.ResponseWriter, r *http.Request) {
				_, err := io.Copy(io.Discard, r.Body)
				assert.ErrorIs(t, err, rediscaps.ErrTooLarge)
				assert.ErrorAs(t, err, new(*http.MaxBytesError))
				w.Header().Set("Location", "/files/1")
				respond(w)
			})
			reply := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("X-Request-Id", "7")
				limited.ServeHTTP(w, r)
			})).stream("123456")

			assert.Equal(t, http.StatusRequestEntityTooLarge, reply.status)
			assert.JSONEq(t, `{"type": "about:blank", "title": "Request Entity Too Large", "status": 413,
				"detail": "The limit \"upload\" allows at most 5 bytes.", "limit": "upload", "max": 5}`, reply.body)
			assert.Empty(t, reply.header.Get("Location"))
			assert.Equal(t, "7", reply.header.Get("X-Request-Id"))
		})
	}
}

func TestAMultipartBodyIsLimitedAndItsFilesAreRemoved(t *testing.T) {
	web := newSite(t, limitingUploads(t, 2000, func(w http.ResponseWriter, r *http.Request) {
		if err := r.ParseMultipartForm(1); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		}
	}))
	spool := t.TempDir()
	t.Setenv("TMPDIR", spool)
	for size, status := range map[int]int{1000: http.StatusOK, 2000: http.StatusRequestEntityTooLarge} {
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		file, err := form.CreateFormFile("file", "zeros")
		require.NoError(t, err)
		_, _ = file.Write(make([]byte, size))
		require.NoError(t, form.Close())
		r := web.request(io.MultiReader(&body))
		r.Header.Set("Content-Type", form.FormDataContentType())

		assert.Equal(t, status, web.send(r).status)
		left, err := os.ReadDir(spool)
		require.NoError(t, err)
		assert.Empty(t, left)
	}
}

func TestAnUploadThatIsTooLargeCostsNoSlot(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"count outside", "size outside"} {
		t.Run(order, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(1))
			p := s.Start()
			outer, inner := p.Middleware(alwaysAcme), startSizes(s.Server, nil, uploadLimit(5)).Middleware(alwaysAcme)
			if order == "size outside" {
				outer, inner = inner, outer
			}
			reply := newSite(t, outer(inner(http.HandlerFunc(echoUpload)))).stream("123456")
			assert.Equal(t, http.StatusRequestEntityTooLarge, reply.status)
			assertEndedOverHTTP(p, false)
		})
	}
}

func TestSizeMiddlewareFailsClosed(t *testing.T) {
	t.Parallel()
	plan := newSizePlan(5)
	p := plan.start(rig.NewServer(t))
	web := newSite(t, p.Middleware(alwaysAcme)(http.HandlerFunc(echoUpload)))
	p.SetDown(true)
	assert.Equal(t, "12345", web.stream("12345").body)
	plan.broken.Store(true)
	assert.Equal(t, http.StatusServiceUnavailable, web.stream("12345").status)
}

func TestTheReadThatRefusesABodyCannotCompleteADecode(t *testing.T) {
	t.Parallel()
	const body = `{"name":"x"}`
	handler := limitingUploads(t, int64(len(body)), func(_ http.ResponseWriter, r *http.Request) {
		assert.ErrorIs(t, json.NewDecoder(r.Body).Decode(new(any)), rediscaps.ErrTooLarge)
	})
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", io.MultiReader(strings.NewReader(body+"\n"))))
	assert.Equal(t, http.StatusRequestEntityTooLarge, w.Code)
}

func TestThePatternOfAMuxShowsOutsideTheSizeMiddleware(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.HandleFunc("POST /files", echoUpload)
	r := httptest.NewRequest(http.MethodPost, "/files", strings.NewReader("a"))
	limitingUploads(t, 5, mux.ServeHTTP).ServeHTTP(httptest.NewRecorder(), r)
	assert.Equal(t, "POST /files", r.Pattern)
}
