package rig

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func UploadLimit(limit int64) rediscaps.Limit { return CapNamed("upload", limit) }

// SizeProcess is one SizeLimiter with its own client.
type SizeProcess struct {
	*rediscaps.SizeLimiter
	*Wire
	t      testing.TB
	Events *Events
}

func (p *SizeProcess) CheckSize(size int64) error { return p.Check(p.t.Context(), Acme, size) }

func (p *SizeProcess) Largest(req rediscaps.Request) int64 {
	p.t.Helper()
	most, err := p.Max(p.t.Context(), req)
	require.NoError(p.t, err)
	return most
}

func StartSizes(s *Server, maxOf rediscaps.MaxFunc, limits ...rediscaps.Limit) *SizeProcess {
	s.T.Helper()
	p := &SizeProcess{Wire: s.Connect(), t: s.T, Events: new(Events)}
	var err error
	p.SizeLimiter, err = rediscaps.NewSizeLimiter(p.Client, rediscaps.SizeConfig{
		Limits: limits, MaxFunc: maxOf, Timeout: Patience, Observer: p.Events.Observe,
		RecheckAfter: SizeRecheck, RefreshEvery: SizeRefresh,
	})
	require.NoError(s.T, err)
	return p
}

// They are long, so that real time does not reach them.
const (
	SizeRecheck = 5 * time.Minute
	SizeRefresh = time.Hour
)

// sizePlan is the source of a MaxFunc.
type sizePlan struct {
	Most, Calls atomic.Int64
	Broken      atomic.Bool
}

func (plan *sizePlan) MaxOf(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
	plan.Calls.Add(1)
	if plan.Broken.Load() {
		return 0, ErrDatabase
	}
	return plan.Most.Load(), nil
}

func (plan *sizePlan) Start(s *Server) *SizeProcess {
	return StartSizes(s, plan.MaxOf, UploadLimit(1))
}

func NewSizePlan(most int64) *sizePlan {
	plan := new(sizePlan)
	plan.Most.Store(most)
	return plan
}

func (p *SizeProcess) ReaderOf(source io.Reader) io.Reader {
	p.t.Helper()
	r, err := p.Reader(p.t.Context(), Acme, source)
	require.NoError(p.t, err)
	return r
}
