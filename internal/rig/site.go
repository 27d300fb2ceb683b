package rig

import (
	"bufio"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Site is a real HTTP server for one handler.
type Site struct {
	*httptest.Server
	t      testing.TB
	Served chan struct{}
}

func (s *Site) Request(body io.Reader) *http.Request {
	r, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.URL, body)
	require.NoError(s.t, err)
	return r
}

// Send returns once the middleware has, which can be after the response. The
// status is 0 if there was none.
func (s *Site) Send(r *http.Request) (reply SiteReply) {
	s.t.Helper()
	_ = Background(s.t, func() error {
		response, err := s.Client().Do(r)
		if err != nil {
			return err
		}
		body, _ := io.ReadAll(response.Body)
		reply = SiteReply{response.StatusCode, response.Header, string(body)}
		return response.Body.Close()
	})()
	Receive(s.t, s.Served)
	return reply
}

func (s *Site) Post() SiteReply {
	s.t.Helper()
	return s.Send(s.Request(nil))
}

// SiteReply is a response that has been read.
type SiteReply struct {
	Status int
	Header http.Header
	Body   string
}

func UnstartedSite(t testing.TB, handler http.Handler) *Site {
	s := &Site{t: t, Served: make(chan struct{}, 100)}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() { s.Served <- struct{}{} }()
		handler.ServeHTTP(w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0) // Some handlers panic.
	t.Cleanup(s.Close)
	return s
}

func NewSite(t testing.TB, handler http.Handler) *Site {
	s := UnstartedSite(t, handler)
	s.Start()
	return s
}

func AlwaysAcme(*http.Request) (rediscaps.Request, error) { return Acme, nil }

// SiteOf puts handler behind p's middleware.
func SiteOf(p *Process, handler http.HandlerFunc) *Site {
	return NewSite(p.Shop.T, p.Middleware(AlwaysAcme)(handler))
}

// AssertEndedOverHTTP checks how p's one reservation has ended.
func AssertEndedOverHTTP(p *Process, committed bool) {
	t := p.Shop.T
	t.Helper()
	commits, cancels := p.Events.Of(rediscaps.OpCommit, rediscaps.OutcomeOK), p.Events.Of(rediscaps.OpCancel, rediscaps.OutcomeOK)
	if committed {
		assert.Len(t, commits, 1)
		assert.Empty(t, cancels)
	} else {
		assert.Empty(t, commits)
		assert.Len(t, cancels, 1)
		p.MustCreate(Acme, 1)
	}
}

// Upload declares the body's length, and stream does not.
func (s *Site) Upload(body string) SiteReply {
	s.t.Helper()
	return s.Send(s.Request(strings.NewReader(body)))
}

func (s *Site) Stream(body string) SiteReply {
	s.t.Helper()
	return s.Send(s.Request(io.MultiReader(strings.NewReader(body))))
}

// FirstLine sends the start of a request, and returns the first line of the
// answer while the connection stays open.
func (s *Site) FirstLine(rest string) string {
	s.t.Helper()
	conn, err := net.Dial("tcp", s.Listener.Addr().String())
	require.NoError(s.t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(Patience)))
	_, err = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: shop\r\n"+rest)
	require.NoError(s.t, err)
	line, err := bufio.NewReader(conn).ReadString('\n')
	require.NoError(s.t, err)
	return strings.TrimSpace(line)
}

func EchoUpload(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, "bad upload", http.StatusBadRequest)
		return
	}
	_, _ = w.Write(body)
}
