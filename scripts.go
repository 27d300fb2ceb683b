package rediscaps

import (
	"context"
	"embed"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

//go:embed lua/*.lua
var luaFiles embed.FS

var (
	reserveScript    = loadScript("reserve")
	readScript       = loadScript("read")
	settleScript     = loadScript("settle")
	extendScript     = loadScript("extend")
	releaseScript    = loadScript("release")
	invalidateScript = loadScript("invalidate")
	sweepScript      = loadScript("sweep")
	beginScript      = loadScript("begin")
	prolongScript    = loadScript("prolong")
	setMaxScript     = loadScript("setmax")
	finishScript     = loadScript("finish")
)

func loadScript(name string) *link.Script { return link.NewScript(script.Source(luaFiles, name)) }

// scriptCall is one run of a script that is not merged with others.
type scriptCall struct {
	script *link.Script
	keys   []string
	args   []any
	reply  *redis.Cmd

	// orphan, if set, is run if the script may have run unseen by the caller.
	orphan func()
}

var (
	scriptCommand    = newScriptCommand(false)
	essentialCommand = newScriptCommand(true)
)

func newScriptCommand(essential bool) *link.Command[scriptCall] {
	return &link.Command[scriptCall]{
		Essential: essential,
		Script:    func(call *scriptCall) *link.Script { return call.script },
		Write: func(args *link.Args, calls []*scriptCall) {
			for _, key := range calls[0].keys {
				args.Key(key)
			}
			args.Add(calls[0].args...)
		},
		Read: func(reply *redis.Cmd, calls []*scriptCall) error {
			calls[0].reply = reply
			return nil
		},
		Orphan: func(call *scriptCall) {
			if call.orphan != nil {
				call.orphan()
			}
		},
	}
}

// numbers runs a script that carries on earlier work and replies with the given
// number of integers.
func (call *scriptCall) numbers(ctx context.Context, l *link.Link, want int) ([]int64, error) {
	if err := link.Do(ctx, l, essentialCommand, call.keys[0], call); err != nil {
		return nil, err
	}
	reply, err := readNumbers(call.reply)
	if err != nil {
		return nil, err
	}
	numbers := reply.next(want)
	return numbers, reply.end()
}

// numberReply is a script's reply, read in order. Reading past its end gives
// zeros, and an error from end.
type numberReply struct {
	rest  []int64
	short bool
}

func readNumbers(cmd *redis.Cmd) (numberReply, error) {
	numbers, err := cmd.Int64Slice()
	return numberReply{rest: numbers}, err
}

func (r *numberReply) next(n int) []int64 {
	if n > len(r.rest) {
		r.short = true
		return make([]int64, n)
	}
	numbers := r.rest[:n]
	r.rest = r.rest[n:]
	return numbers
}

func (r *numberReply) end() error {
	if r.short || len(r.rest) > 0 {
		return fmt.Errorf("a script's reply has the wrong length: too short %t, %d left over", r.short, len(r.rest))
	}
	return nil
}

// newToken returns 16 random characters.
func newToken() string {
	return fmt.Sprintf("%016x", rand.Uint64()) //nolint:gosec // it must be unique, not secret
}

// The scripts write Unlimited as -1, since Lua cannot hold it.

func maxToScript(limit int64) int64 {
	if limit == Unlimited {
		return -1
	}
	return limit
}

func maxFromScript(limit int64) int64 {
	if limit < 0 {
		return Unlimited
	}
	return limit
}

func milliseconds(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

// encodeRule returns the JSON that lua/counter.lua describes, less its closing
// brace, which appendRule adds.
func encodeRule(r *rule, cfg *CountConfig) string {
	lease, refresh := cfg.Lease.Milliseconds(), cfg.RefreshEvery.Milliseconds()
	// A counter outlives its count, so that an old count is there to go on with
	// when the database fails.
	keep := 10*refresh + 2*lease + cfg.longestTokenLife().Milliseconds()
	text := fmt.Sprintf(`{"lease":%d,"refresh":%d,"recheck":%d,"keep":%d`,
		lease, refresh, cfg.RecheckAfter.Milliseconds(), keep)
	if r.dynamic {
		text += fmt.Sprintf(`,"base":"%d"`, maxToScript(r.Max))
	} else {
		text += fmt.Sprintf(`,"base":"","max":%d`, maxToScript(r.Max))
	}
	if r.Window > 0 {
		text += fmt.Sprintf(`,"window":%d`, r.Window.Milliseconds())
	}
	if r.Shadow {
		text += `,"shadow":true`
	}
	if r.certain() {
		text += `,"certain":true`
	}
	return text
}

func appendRule(text []byte, r *rule) []byte {
	text = append(text, r.encoded...)
	if !r.added.IsZero() {
		if since := time.Since(r.added); since < r.refreshEvery {
			text = strconv.AppendInt(append(text, `,"since":`...), since.Microseconds(), 10)
		}
	}
	return append(text, '}')
}

// ruleTable numbers the rules of one script call, so that each is sent once.
type ruleTable []*rule

func (t *ruleTable) number(r *rule) int64 {
	for i, known := range *t {
		if known == r {
			return int64(i + 1)
		}
	}
	*t = append(*t, r)
	return int64(len(*t))
}

func (t ruleTable) json() []byte {
	text := append(make([]byte, 0, 128*len(t)), '[')
	for _, r := range t {
		text = append(appendRule(text, r), ',')
	}
	return closeArray(text)
}

// The hot scripts take one flat JSON array, because Redis decodes that far
// faster than as many arguments. Each element is appended with a comma.

func appendNumber(text []byte, n int64) []byte {
	return append(strconv.AppendInt(text, n, 10), ',')
}

func closeArray(text []byte) []byte {
	text[len(text)-1] = ']'
	return text
}
