package rediscaps_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func limitingUploads(t *testing.T, most int64, handler http.HandlerFunc) http.Handler {
	return rig.StartSizes(rig.NewServer(t), nil, rig.UploadLimit(most)).Middleware(rig.AlwaysAcme)(handler)
}

func TestABodyOfExactlyMaxPassesAndOneMoreIs413(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		web := rig.UnstartedSite(t, limitingUploads(t, 5, rig.EchoUpload))
		web.EnableHTTP2 = http2
		web.StartTLS()
		for _, send := range []func(string) rig.SiteReply{web.Upload, web.Stream} {
			assert.Equal(t, http.StatusOK, send("").Status)
			assert.Equal(t, "12345", send("12345").Body)
			refused := send("123456")
			assert.Equal(t, http.StatusRequestEntityTooLarge, refused.Status)
			assert.Contains(t, refused.Body, `"max":5`)
		}
	}
}

func TestADeclaredLengthIsRefusedBeforeTheHandlerAnd100Continue(t *testing.T) {
	t.Parallel()
	lengths := make(chan int64, 2)
	web := rig.NewSite(t, limitingUploads(t, 5, func(w http.ResponseWriter, r *http.Request) {
		lengths <- r.ContentLength
		rig.EchoUpload(w, r)
	}))
	const expecting = "Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
	assert.Equal(t, "HTTP/1.1 413 Request Entity Too Large", web.FirstLine(fmt.Sprintf(expecting, 6)))
	assert.Equal(t, "HTTP/1.1 100 Continue", web.FirstLine(fmt.Sprintf(expecting, 5)))
	assert.EqualValues(t, 5, rig.Receive(t, lengths))
}

func TestThe413DoesNotWaitForTheRestOfAStream(t *testing.T) {
	t.Parallel()
	web := rig.NewSite(t, limitingUploads(t, 5, rig.EchoUpload))
	assert.Equal(t, "HTTP/1.1 413 Request Entity Too Large", web.FirstLine("Transfer-Encoding: chunked\r\n\r\n6\r\n123456\r\n"))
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
			reply := rig.NewSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("X-Request-Id", "7")
				limited.ServeHTTP(w, r)
			})).Stream("123456")

			assert.Equal(t, http.StatusRequestEntityTooLarge, reply.Status)
			assert.JSONEq(t, `{"type": "about:blank", "title": "Request Entity Too Large", "status": 413,
				"detail": "The limit \"upload\" allows at most 5 bytes.", "limit": "upload", "max": 5}`, reply.Body)
			assert.Empty(t, reply.Header.Get("Location"))
			assert.Equal(t, "7", reply.Header.Get("X-Request-Id"))
		})
	}
}

func TestAMultipartBodyIsLimitedAndItsFilesAreRemoved(t *testing.T) {
	web := rig.NewSite(t, limitingUploads(t, 2000, func(w http.ResponseWriter, r *http.Request) {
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
		r := web.Request(io.MultiReader(&body))
		r.Header.Set("Content-Type", form.FormDataContentType())

		assert.Equal(t, status, web.Send(r).Status)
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
			outer, inner := p.Middleware(rig.AlwaysAcme), rig.StartSizes(s.Server, nil, rig.UploadLimit(5)).Middleware(rig.AlwaysAcme)
			if order == "size outside" {
				outer, inner = inner, outer
			}
			reply := rig.NewSite(t, outer(inner(http.HandlerFunc(rig.EchoUpload)))).Stream("123456")
			assert.Equal(t, http.StatusRequestEntityTooLarge, reply.Status)
			rig.AssertEndedOverHTTP(p, false)
		})
	}
}

func TestSizeMiddlewareFailsClosed(t *testing.T) {
	t.Parallel()
	plan := rig.NewSizePlan(5)
	p := plan.Start(rig.NewServer(t))
	web := rig.NewSite(t, p.Middleware(rig.AlwaysAcme)(http.HandlerFunc(rig.EchoUpload)))
	p.SetDown(true)
	assert.Equal(t, "12345", web.Stream("12345").Body)
	plan.Broken.Store(true)
	assert.Equal(t, http.StatusServiceUnavailable, web.Stream("12345").Status)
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
	mux.HandleFunc("POST /files", rig.EchoUpload)
	r := httptest.NewRequest(http.MethodPost, "/files", strings.NewReader("a"))
	limitingUploads(t, 5, mux.ServeHTTP).ServeHTTP(httptest.NewRecorder(), r)
	assert.Equal(t, "POST /files", r.Pattern)
}
