package cache_test

import (
	"strconv"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps/internal/rig"
)

// A proxy can put an error among an array's elements. A client that stopped reading there
// would take the rest for the replies to the next commands of the pipeline.
func TestAnErrorInTheElementsOfOneReplyGivesNoCallerAnothersValues(t *testing.T) {
	t.Parallel()
	mini, generation := miniredis.RunT(t), strings.Repeat("0", 16)
	mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, keys ...string) bool {
		if command != "MGET" {
			return false
		}
		peer.WriteLen(len(keys))
		for i, key := range keys {
			switch {
			case strings.Contains(key, ":loading}") && i == len(keys)-2:
				peer.WriteError("LOADING Redis is loading the dataset in memory")
			case strings.Contains(key, "}:g:"):
				peer.WriteBulk(generation)
			default:
				peer.WriteBulk(generation + `v"` + key + `"`)
			}
		}
		return true
	})
	store, ids := cacheOf[string](&rig.Server{T: t, Addrs: []string{mini.Addr()}, Mini: mini}), numberedIDs(600)
	for range 5 {
		rig.Together(40, func(i int) error {
			tenant := strconv.Itoa(i)
			if i == 20 {
				tenant = "loading"
			}
			if values, err := store.GetMany(t.Context(), tenant, ids...); len(values) > 0 && err == nil {
				assert.Contains(t, values["0"], ":"+tenant+"}")
			}
			return nil
		})
	}
}
