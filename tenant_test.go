package rediscaps_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAPurgeTouchesNoOtherTenantOrNamespaceWhateverTheirNames(t *testing.T) {
	t.Parallel()
	s, ctx := rig.NewShop(t, rig.Projects(10), rig.AsGlobal(rig.CapNamed("all", 1000))), t.Context()
	p, cache := s.Start(), startCache(s.Server, cacheRefreshes)
	tenants := []string{
		"*", "?", "[a-z]", `\`, `a\`, "a*", "a", "A", "ab", "a:b", "a}", "a}:e:users", "}", "{", ":", " ", "+", "%2A", "a.b", "a-b", "\n", "\x00",
		"\xff", "\xfe", "ü", strings.Repeat("é", rediscaps.MaxIDLength/2),
	}
	for _, namespace := range []rediscaps.Namespace{"sho", "shop:a", "shop*"} {
		store := cacheOf[string](s.Server, func(cfg *rediscaps.HashConfig) { cfg.Namespace = namespace })
		require.NoError(t, store.Set(ctx, "a", "ann", "x"))
	}
	p.MustCreate(rig.Acme, 1)
	var before [][]string // the keys before each tenant came
	for _, tenant := range slices.Backward(tenants) {
		before = append(before, s.Keys())
		p.MustCreate(rediscaps.For(tenant), 1)
		require.NoError(t, cache.Set(ctx, tenant, "ann", "x"))
	}
	for i, tenant := range tenants {
		require.NoError(t, rediscaps.PurgeTenant(ctx, s.Admin, "shop", tenant))
		require.Equal(t, before[len(tenants)-1-i], s.Keys(), "%q", tenant)
	}
}

func TestAPurgeThatFailsOrIsCancelledSaysSoAndCanBeRepeated(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	w := s.Connect()
	w.Client.AddHook(argumentLimit{t})
	rig.AddAcmeKeys(t, s.Admin)
	for _, step := range []string{"scan", "unlink"} {
		w.Once(step, func(func() error) error { return rig.ReplyError("NOPERM not for you") })
		err := rediscaps.PurgeTenant(t.Context(), w.Client, "shop", "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorContains(t, err, `the purge of tenant "acme" is incomplete`)
	}

	stuck := w.HoldAfter("unlink")
	ctx, cancel := context.WithCancel(t.Context())
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(ctx, w.Client, "shop", "acme") })
	stuck.Await()
	cancel()
	err := wait()
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "incomplete")
	assert.NotEmpty(t, s.Keys())

	rig.PurgeAcme(t, w.Client)
	assert.Empty(t, s.Keys())
}

func TestALoadInFlightDoesNotUndoAPurge(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	finishRefresh := p.holdRefresh(cacheLoads("purged"))
	finishLoad, finishPage := p.slowLoad("bob", "purged"), p.holdPage(new(rows).load, "cy", "di")
	rig.PurgeAcme(t, p.Server.Admin)
	finishRefresh()
	finishLoad()
	finishPage()
	assert.Empty(t, p.Server.Keys())
}

func TestALoadThatEndsDuringAPurgeLeavesNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	finish, w := startCache(s, cacheRefreshes).slowLoad("ann", "purged"), s.Connect()
	scanned := w.HoldBefore("unlink")
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(t.Context(), w.Client, "shop", "acme") })
	scanned.Await()
	finish()
	scanned.Open()
	require.NoError(t, wait())
	assert.Empty(t, s.Keys())
}

func TestRefreshTenantLeavesOtherLimitersKeysAlone(t *testing.T) {
	t.Parallel()
	limit, book := rig.LimitOnEachUser(rediscaps.Limit{}), &rig.PlanBook{Most: 5}
	otherName, otherNamespace, otherKind := limit, limit, limit
	otherName.Name, otherNamespace.Namespace, otherKind.Window = "tokens", "shop2", time.Hour
	server := rig.NewServer(t)
	for _, other := range []rediscaps.Limit{otherName, otherNamespace, otherKind} {
		rig.ShopOn(server, other).Start(book.Configure).MustCreate(rig.AcmeUser(0), 1)
	}
	rig.StartSizes(server, book.MaxOf, limit).Largest(rig.AcmeUser(0))
	startCache(server).through("ann", "Ann")

	before := server.Hashes()
	book.Change(1, nil)
	require.NoError(t, rig.ShopOn(server, limit).Start(book.Configure).RefreshTenant(t.Context(), "acme"))
	assert.Empty(t, book.AskedFor())
	assert.Equal(t, before, server.Hashes())
}
