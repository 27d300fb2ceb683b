package api

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/rls"
	"github.com/rediscaps/rediscaps/server/internal/serve"
)

// auth is a spend for a proxy's forward-auth.
func (s *Service) auth(w http.ResponseWriter, r *http.Request) error {
	deny, err := denyStatus(r)
	if err != nil {
		return err
	}
	c, err := s.readHeaders(r)
	if err != nil {
		return err
	}
	counters, err := s.charge(r.Context(), c)
	if own := rediscaps.StatusCode(err); deny != 0 && (own == http.StatusTooManyRequests || own == http.StatusPaymentRequired) {
		w.Header().Set("X-Limit-Status", strconv.Itoa(own))
		return rediscaps.WithStatus(err, deny)
	} else if err != nil {
		return err
	}
	c.describe(w.Header(), counters)
	// With a body, nginx would close the connection after each request.
	w.WriteHeader(http.StatusOK)
	return nil
}

// denyStatus returns 0 if there is none. Other parameters may be those of the proxy's client, and are ignored.
func denyStatus(r *http.Request) (int, error) {
	values := r.URL.Query()["deny"]
	if len(values) == 0 {
		return 0, nil
	}
	deny, err := strconv.Atoi(values[0])
	if err != nil || len(values) > 1 || deny < 400 || deny > 499 {
		return 0, invalidf(`"deny" must be one status from 400 to 499`)
	}
	return deny, nil
}

func (s *Service) readHeaders(r *http.Request) (*call, error) {
	n, err := s.namespace(pathValue(r, "namespace"))
	if err != nil {
		return nil, err
	}
	c := &call{namespace: n, tenant: r.Header.Get("X-Tenant"), attributes: object[text]{}}
	read := []string{"X-Tenant"}
	for _, name := range n.attributes {
		if values := r.Header.Values("X-Attr-" + name); len(values) > 0 {
			c.attributes[name], read = text(values[0]), append(read, "X-Attr-"+name)
		}
	}
	// A proxy that adds to its client's header, and does not replace it, would let the client choose.
	if i := slices.IndexFunc(read, func(name string) bool { return len(r.Header.Values(name)) > 1 }); i >= 0 {
		return nil, invalidf("the header %s is repeated", read[i])
	}
	return c, checkID("header X-Tenant", c.tenant)
}

// GRPC returns a server of Envoy's rate-limit service, with reflection.
func (s *Service) GRPC() *grpc.Server {
	server := serve.NewGRPC(
		grpc.UnaryInterceptor(func(ctx context.Context, in any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if err := s.access.checkGRPC(ctx); err != nil {
				return nil, err
			}
			return next(ctx, in)
		}),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			if err := s.access.checkGRPC(stream.Context()); err != nil {
				return err
			}
			return next(service, stream)
		}))
	rls.Register(server, s.shouldRateLimit)
	reflection.Register(server)
	return server
}

func (s *Service) shouldRateLimit(ctx context.Context, in rls.Request) (decision rls.Decision, _ error) {
	done := s.metrics.begin("ShouldRateLimit")
	var counters []rediscaps.Counter
	c, err := s.readDescriptors(in)
	if err == nil {
		counters, err = s.charge(ctx, c)
	}
	done(rediscaps.StatusCode(err))

	header := http.Header{}
	if p, ok := errors.AsType[*Problem](err); ok {
		return decision, status.Error(codes.InvalidArgument, p.Detail)
	} else if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok && !errors.Is(err, rediscaps.ErrUnavailable) {
		decision.OverLimit = true
		setRefusalHeaders(header, refusal)
	} else if err != nil {
		return decision, err
	}
	c.describe(header, counters)
	for _, name := range slices.Sorted(maps.Keys(header)) {
		decision.Headers = append(decision.Headers, rls.Header{Key: name, Value: header.Get(name)})
	}
	return decision, nil
}

// readDescriptors makes one request of all the descriptors, so they must agree.
func (s *Service) readDescriptors(in rls.Request) (*call, error) {
	n, err := s.namespace(in.Domain)
	if err != nil {
		return nil, err
	}
	c := &call{namespace: n, attributes: object[text]{}}
	for _, descriptor := range in.Descriptors {
		hits := in.Hits
		if own := descriptor.GetHitsAddend(); own != nil {
			hits = own.GetValue()
		}
		if hits > uint64(rediscaps.MaxAmount) || descriptor.GetIsNegativeHits() {
			return nil, invalidf("the hits must be from 0 to %d", rediscaps.MaxAmount)
		}
		c.amount = new(max(*cmp.Or(c.amount, new(amount)), amount(hits)))
		for _, entry := range descriptor.GetEntries() {
			key, value := entry.GetKey(), text(entry.GetValue())
			if earlier, ok := c.attributes[key]; ok && earlier != value && (key == "tenant" || slices.Contains(n.attributes, key)) {
				return nil, invalidf("the entry %s has two values", quote(key))
			}
			c.attributes[key] = value
		}
	}
	c.tenant = string(c.attributes["tenant"])
	return c, checkID(`entry "tenant"`, c.tenant)
}
