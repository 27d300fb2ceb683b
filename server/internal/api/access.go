package api

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Access says who may call what.
type Access struct {
	Token      string // guards the decisions, and on loopback the admin routes if there is no AdminToken
	AdminToken string

	// Exposed says that the HTTP port can be reached from beyond loopback. It needs a Token.
	Exposed bool

	// Host is a name for the HTTP port that is as good as localhost.
	Host string
}

// guard is what a route asks of its caller.
type guard int

const (
	forAnybody guard = iota
	forEitherToken
	forClients
	forProxies
	forAdmins
)

func (a Access) check(r *http.Request, g guard) error {
	bearer := bearerToken(r.Header.Get("Authorization"))
	switch {
	case g == forProxies: // Authorization, Host and Origin are those of the proxy's client.
		if a.Token == "" || equal(r.Header.Get("X-Rediscaps-Token"), a.Token) {
			return nil
		}
		return problemf(http.StatusUnauthorized, "This route needs the header X-Rediscaps-Token, with the server's REDISCAPS_TOKEN.")
	case g == forAdmins && a.AdminToken != "":
		return needBearer(bearer, a.AdminToken, "REDISCAPS_ADMIN_TOKEN")
	case g == forAdmins && a.Exposed:
		return problemf(http.StatusForbidden, "The admin routes are off, since the server listens beyond loopback and has no REDISCAPS_ADMIN_TOKEN.")
	case a.Token == "":
		return a.refuseWebPages(r)
	case g == forAnybody, g == forEitherToken && a.AdminToken != "" && equal(bearer, a.AdminToken):
		return nil
	}
	return needBearer(bearer, a.Token, "REDISCAPS_TOKEN")
}

func needBearer(got, want, variable string) error {
	if equal(got, want) {
		return nil
	}
	return problemf(http.StatusUnauthorized, "This route needs the server's %s as a bearer token.", variable)
}

// refuseWebPages stands in for a token. A page's request to loopback has an Origin or says that it
// is from another site. One whose own name was made to resolve to loopback has that name as its Host.
func (a Access) refuseWebPages(r *http.Request) error {
	host := (&url.URL{Host: r.Host}).Hostname()
	if ip, err := netip.ParseAddr(host); (err != nil || !ip.IsLoopback()) &&
		!strings.EqualFold(host, "localhost") && !strings.EqualFold(host, cmp.Or(a.Host, "localhost")) {
		return problemf(http.StatusForbidden, "With no REDISCAPS_TOKEN the Host must be localhost or a loopback address, and it is %s.", quote(r.Host))
	}
	if site := r.Header.Get("Sec-Fetch-Site"); len(r.Header.Values("Origin")) > 0 || site != "" && site != "none" {
		return problemf(http.StatusForbidden, "With no REDISCAPS_TOKEN, requests from web pages are refused: this one has an Origin or a Sec-Fetch-Site.")
	}
	return nil
}

func (a Access) checkGRPC(ctx context.Context) error {
	if a.Token == "" {
		return nil
	}
	if values := metadata.ValueFromIncomingContext(ctx, "authorization"); len(values) == 1 && equal(bearerToken(values[0]), a.Token) {
		return nil
	}
	return status.Error(codes.Unauthenticated, "This service needs the server's REDISCAPS_TOKEN as a bearer token.")
}

func bearerToken(authorization string) string {
	if scheme, token, _ := strings.Cut(authorization, " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}

// equal takes a time that tells nothing of the token, not even its length.
func equal(got, want string) bool {
	a, b := sha256.Sum256([]byte(got)), sha256.Sum256([]byte(want))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}
