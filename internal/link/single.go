package link

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// sampleTags is how many hash tags must lead to the same server. A proxy with
	// two even shards passes for one server with a chance of 2^-64.
	sampleTags = 64
	markerLife = 10 * time.Second
)

// singleServer knows whether one server has all keys. A proxy may route a script by
// its first key, and the other tenants' counters would then land on the wrong shard.
type singleServer struct {
	proved, ruledOut atomic.Bool
	check            schedule
}

// ruleOut is for a single server that still refuses to mix slots.
func (s *singleServer) ruleOut() { s.ruledOut.Store(true) }

// mayShare reports whether all the calls may share a command, whatever their hash tags.
// It asks the server only when that would gain something.
func (ln *lane) mayShare(ctx context.Context, calls []*call) bool {
	single := &ln.link.single
	if !slices.ContainsFunc(calls, func(c *call) bool { return c.key != calls[0].key }) {
		return true
	}
	if !ln.link.plainClient || single.ruledOut.Load() {
		return false
	}
	tag := hashTag(calls[0].key)
	if slices.ContainsFunc(calls, func(c *call) bool { return hashTag(c.key) != tag }) && single.check.claim(retryAfter) {
		proved, err := isSingleServer(ctx, ln.link.client, calls[0].key)
		single.proved.Store(proved)
		if ln.link.answered(err) {
			ln.watchdog.noteReply()
			single.check.putOff(recheckAfter)
		}
	}
	return single.proved.Load()
}

// isSingleServer sets a marker, and has scripts under other hash tags look for it,
// all in one round trip. HELLO and INFO would prove nothing: a proxy can pass them
// on to one of its shards, and an ACL can deny INFO.
func isSingleServer(ctx context.Context, client redis.UniversalClient, key string) (bool, error) {
	prefix, _, _ := strings.Cut(key, "}") // The keys begin as real ones do, for the sake of an ACL.
	prefix += "/" + rand.Text()[:8]
	marker := prefix + "}:probe"

	pipe := client.Pipeline()
	pipe.Eval(ctx, callScript, []string{marker}, "SET", marker, 1, "PX", markerLife.Milliseconds())
	looks := make([]*redis.Cmd, sampleTags)
	for i := range looks {
		looks[i] = pipe.Eval(ctx, callScript, []string{prefix + strconv.Itoa(i) + "}:probe"}, "EXISTS", marker)
	}
	pipe.Eval(ctx, callScript, []string{marker}, "DEL", marker)
	_, err := pipe.Exec(ctx)
	return !slices.ContainsFunc(looks, func(look *redis.Cmd) bool { return look.Val() != int64(1) }), err
}
