package cache_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// asking returns a loader that reads id through p.
func (p *cacheProcess) asking(id string, load cacheLoader) cacheLoader {
	return func(ctx context.Context) (string, error) { return p.GetOrLoad(ctx, "acme", id, load) }
}

func TestALoaderThatAsksForItsOwnIDIsToldAtOnce(t *testing.T) {
	t.Parallel()
	for _, down := range []bool{false, true} {
		p := startCache(rig.NewServer(t))
		p.SetDown(down)
		err := p.ask(t.Context(), "ann", p.asking("ann", cacheLoads("x"))).wait()
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, `cycle: the loader of id "ann" in store "users" asks for id "ann" in store "users"`)
		assert.Equal(t, "Ann", p.through("ann", "Ann"))
	}
}

func TestACycleThroughSeveralIDsAndStoresIsNamed(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	users, teams := startCache(s), startCache(s, func(cfg *rediscaps.HashConfig) { cfg.Name = "teams" })
	err := users.ask(t.Context(), "ann", teams.asking("red", users.asking("bob", users.asking("ann", cacheLoads("x"))))).wait()
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
	// The loader that begins to wait last is told, so the cycle can start anywhere.
	for _, wait := range []string{
		`"ann" in store "users"(, whose loader)? asks for id "red" in store "teams"`,
		`"red" in store "teams"(, whose loader)? asks for id "bob" in store "users"`,
		`"bob" in store "users"(, whose loader)? asks for id "ann" in store "users"`,
	} {
		assert.Regexp(t, wait, err)
	}
}

func TestACycleBetweenTheLoadsOfTwoCallersIsFound(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	ann, loadingAnn := p.hold(t.Context(), "ann", p.asking("bob", p.asking("ann", cacheLoads("x"))))
	bob, loadingBob := p.hold(t.Context(), "bob", p.asking("ann", p.asking("bob", cacheLoads("x"))))
	loadingAnn.Open()
	loadingBob.Open()
	assert.ErrorContains(t, ann.wait(), "cycle")
	assert.ErrorContains(t, bob.wait(), "cycle")
}

func TestNestedLoadsWithoutACycleSucceed(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	users, teams := startCache(s), startCache(s, func(cfg *rediscaps.HashConfig) { cfg.Name = "teams" })
	var kept context.Context
	assert.Equal(t, "x", users.ask(t.Context(), "ann", func(ctx context.Context) (string, error) {
		kept = context.WithoutCancel(ctx)
		return teams.asking("ann", users.asking("bob", cacheLoads("x")))(ctx)
	}).value())

	require.NoError(t, users.Delete(kept, "acme", "ann"))
	assert.Equal(t, "y", users.ask(kept, "ann", cacheLoads("y")).value(), "that load is over")
}

func TestAPageLoaderThatAsksForOneOfItsIDsIsToldAtOnce(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		p := startCache(rig.NewServer(t), setting)
		_, err := p.GetOrLoadMany(t.Context(), "acme", []string{"ann", "bob"}, func(ctx context.Context, _ []string) (map[string]string, error) {
			return p.GetOrLoadMany(ctx, "acme", []string{"cy", "bob"}, new(rows).load)
		})
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, `the loader of id "bob"`)
	})
}
