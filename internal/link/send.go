package link

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
)

const (
	// maxRetries is how often a command is sent again after a broken connection
	// or a redirect, on top of go-redis's own retries.
	maxRetries = 3
	retryPause = 10 * time.Millisecond
)

// sending is one sender's work on one batch.
type sending struct {
	*lane
	batch *batch

	// These are about the last round trip.
	via       *redis.Client // the detour that it took, or nil
	pause     bool          // the next one should wait a moment
	probed    bool          // a connection broke, and a new one was tried
	crowded   bool          // the server closes new connections, but the client has others
	outage    error         // what trips the breaker, once every reply is handled
	rejection error         // why the server turned the new connection away, if it did
}

// send runs a batch in one round trip, or more if a part must be sent again,
// and finishes every call. Its callers wake together after the last, which is
// cheaper than waking each, and a part is seldom sent again.
func (ln *lane) send(b *batch) {
	calls := slices.DeleteFunc(b.calls, func(c *call) bool { return c.claimed.Load() })
	values := context.Background()
	if len(calls) == 1 {
		values = context.WithoutCancel(calls[0].ctx)
	}
	// The end of the batch stops go-redis's retries, though not a read.
	ctx, cancel := context.WithCancel(values)
	defer cancel()
	if b.stopSending.Store(&cancel); b.ended.Load() {
		return
	}

	s := sending{lane: ln, batch: b}
	for parts := merge(calls, ln.mayShare(ctx, calls)); len(parts) > 0; {
		s.roundTrip(ctx, parts)
		var again []*part
		for _, p := range parts {
			again = append(again, s.handleReply(ctx, p)...)
		}
		if s.outage != nil {
			ln.trip(b, s.outage)
		}
		if parts = again; s.pause {
			_ = flight.Sleep(ctx, retryPause) // If the batch ends, the next round trip fails at once.
		}
	}
	b.timer.Stop()
	b.end(nil)
}

func (s *sending) roundTrip(ctx context.Context, parts []*part) {
	*s = sending{lane: s.lane, batch: s.batch, via: s.detour.Load()}
	client := s.link.client
	if s.via != nil {
		client = s.via
	}
	for _, p := range parts {
		p.cmd = redis.NewCmd(ctx, p.words...)
	}

	err := ctx.Err()
	switch {
	case err != nil:
	case len(parts) == 1 && !parts[0].byKey && !s.link.router.hidesCluster():
		err = client.Process(ctx, parts[0].cmd)
	default:
		// Also for a lone command, which a cluster's AutoPipeliner would otherwise
		// put in one batch with the commands for other shards.
		pipe := client.Pipeline()
		for _, p := range parts {
			p.queue(ctx, pipe)
		}
		_, err = pipe.Exec(ctx)
		for _, p := range parts {
			p.joinPieces()
		}
	}
	// A hook can fail a pipeline without failing its commands.
	for _, p := range parts {
		if err != nil && p.cmd.Err() == nil && p.cmd.Val() == nil {
			p.cmd.SetErr(err)
		}
	}
	if s.link.answered(parts[0].cmd.Err()) {
		s.watchdog.noteReply()
	}
	if err == nil {
		s.checkEviction()
	}
}

// handleReply finishes p's calls, or returns the parts to send in its place.
func (s *sending) handleReply(ctx context.Context, p *part) []*part {
	err := p.cmd.Err()
	if err == nil {
		return p.finish(s.batch.read(p))
	}

	p.mayHaveRun = p.mayHaveRun || outcomeUnknown(err)
	if repliesWith(err, []string{hiddenCause}) {
		// It is an outage, unless the server answers and refuses the command.
		if cause := tryWriteByScript(ctx, s.link.client, p.calls[0].key); cause != nil && s.link.answered(cause) {
			err = cause
			p.cmd.SetErr(cause)
		}
	}
	fault := s.link.faultOf(err)
	switch {
	case s.batch.ended.Load():
		<-s.batch.done
		return p.finish(s.batch.failure)
	case redis.HasErrorPrefix(err, "NOSCRIPT") && p.script != nil:
		p.sendSource()
	case s.via != nil && (!s.link.answered(err) || isRedirect(err)):
		// The error is about the detour. The cluster client may know better by now.
		s.detour.CompareAndSwap(s.via, nil)
	case fault == faultTimeout:
		s.pause = true // The watchdog decides how long to keep trying.
	case fault == faultBroken:
		return s.afterBrokenConnection(ctx, p)
	case fault == faultOther && isReply(err):
		return s.afterErrorReply(p)
	default:
		return s.fail(p, fault)
	}
	return []*part{p}
}

// fail finishes p with its command's error, and notes an outage that will last.
func (s *sending) fail(p *part, fault fault) []*part {
	err := s.link.explain(p.cmd.Err())
	lasting := repliesWith(err, lastingRefusals)
	if lasting {
		s.link.router.reload()
	}
	if fault == faultUnreachable || lasting && s.keepsRefusing() {
		s.outage = err
	}
	return p.finish(err)
}

// afterBrokenConnection asks a new connection whether the server is gone.
func (s *sending) afterBrokenConnection(ctx context.Context, p *part) []*part {
	if !s.probed {
		s.probed = true
		err := s.probeDirectly(ctx)
		switch {
		case turnsAway(err):
			s.rejection = err
		case errors.Is(err, errHandshakeCut) && s.hasConnections():
			s.crowded = true
		case !s.link.rulesOutOutage(err) && s.link.faultOf(err) != faultTimeout && ctx.Err() == nil:
			s.outage = down(err)
		}
	}
	switch {
	case s.outage != nil:
		return p.finish(s.outage)
	case s.batch.ended.Load():
		return []*part{p} // To be finished with the batch's error.
	case s.batch.plain && len(s.batch.calls) > 1:
		// Redis closes a connection whose replies outgrow its output buffer, and
		// that loses the whole pipeline.
		return p.finish(errSendAlone)
	case s.crowded:
		s.pause = true // The watchdog sees whether the client's connections are answered.
		return []*part{p}
	case s.rejection != nil:
		return p.finish(s.link.explain(s.rejection))
	case p.retries == maxRetries:
		return s.fail(p, faultBroken)
	}
	p.retries++
	return []*part{p}
}

// afterErrorReply handles the refusal of a command by a server that works.
func (s *sending) afterErrorReply(p *part) []*part {
	err := p.cmd.Err()
	switch {
	case redis.HasErrorPrefix(err, "TRYAGAIN") && p.onlyKeys() && !p.byKey:
		// While a slot moves, a command for several keys is refused for as long as
		// one of them is missing. A command for one key is redirected.
		p.byKey = true
	case len(p.calls) > 1:
		// The cause may be one caller's key, so each tries alone.
		if redis.HasErrorPrefix(err, "CROSSSLOT") {
			s.link.single.ruleOut()
		}
		return p.separate()
	case isRedirect(err) && !s.link.plainClient && p.retries < maxRetries:
		p.retries++
		s.pause = true
	default:
		return s.fail(p, faultOther)
	}
	return []*part{p}
}

// finish gives each of p's calls its result. It leaves no part to send.
func (p *part) finish(err error) []*part {
	for _, c := range p.calls {
		c.finish(err, p.mayHaveRun)
	}
	return nil
}
