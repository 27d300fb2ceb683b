// Package capstest helps to unit-test code that uses rediscaps, with no server.
//
// [NewRedis] gives a client on an in-memory Redis, with a clock to set and
// advance, and an outage to switch on and off. [Table] stands in for the database.
//
// Give the limiter a truthful Counter, such as [Table.Counter]. The limiter
// believes its Counter over Redis, so one that always returns 0 hands the whole
// quota back at each recount, and a test of "the 101st create is refused" then
// passes or fails by when recounts happen.
package capstest

import (
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// Redis is an in-memory Redis that lasts for one test.
type Redis struct {
	// Client is the client to give to the stores.
	Client *redis.Client

	// Server is the miniredis behind it, to look at or tamper with.
	Server *miniredis.Miniredis

	clock clock
}

// NewRedis starts a Redis that stops when the test ends. Nothing in it ages
// until [Redis.Advance] moves its clock.
func NewRedis(t testing.TB) *Redis {
	t.Helper()
	server := miniredis.RunT(t)
	client := redis.NewClient(&redis.Options{Addr: server.Addr(), MaxRetries: -1})
	t.Cleanup(func() { _ = client.Close() })
	r := &Redis{Client: client, Server: server}
	client.AddHook(beforeCommands(func() { r.clock.show(server) }))
	return r
}

// Advance moves the clock that leases, counts' ages, windows, budgets' periods and
// cache entries go by. The timers of the process don't move with it, so Do does not
// renew the lease of a create that Advance has aged, and a request's Wait takes
// real time.
func (r *Redis) Advance(d time.Duration) {
	r.Server.FastForward(d)
	r.clock.advance(d)
	r.clock.show(r.Server)
}

// SetTime sets the date and time that budgets' periods go by, and stops it there
// until the next Advance or SetTime. A step forward ages what is stored, as
// Advance does. A step back makes nothing younger.
func (r *Redis) SetTime(now time.Time) {
	r.Server.FastForward(max(0, now.Sub(r.Now())))
	r.clock.stopAt(now)
	r.clock.show(r.Server)
}

// Now returns the time that budgets' periods go by. Until [Redis.SetTime] is
// called, that is the real time plus what Advance has added.
func (r *Redis) Now() time.Time { return r.clock.now() }

// SetDown starts or ends an outage. The stores see either at their next call,
// and the data is kept.
func (r *Redis) SetDown(down bool) {
	if down {
		r.Server.SetError("MASTERDOWN capstest has switched Redis off")
	} else {
		r.Server.SetError("")
	}
}

// Flush loses all data, as a restart without persistence does.
func (r *Redis) Flush() { r.Server.FlushAll() }
