package link

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// A wait is watched, and the server probed, from this round on. A call that
	// is answered sooner costs one timer.
	firstRound = roundsPerTimeout / 4

	// silentRounds must pass with no reply before the server counts as silent. A
	// probe needs about half as many passes through the scheduler: to dial, log
	// in and send its command.
	silentRounds = roundsPerTimeout - firstRound

	// slowWait is how many timeouts a call waits for a server that answers others.
	slowWait = 4

	// blindWait is how many timeouts the first call waits for a handshake that no
	// probe can see. Through Sentinels that has about twelve round trips.
	blindWait = 6

	// longestWait is how many timeouts any call waits, whatever the reason.
	longestWait = 20

	// maxProbes bounds the probes that are left behind on a silent server.
	maxProbes = 32
)

// watchdog decides when to stop waiting for one server, and whether the server
// is to blame.
type watchdog struct {
	link *Link

	// probe asks through the user's client, and probeDirectly on a connection
	// that shares nothing with the user's. Either may be nil.
	probe, probeDirectly func(context.Context) error

	lastReply  atomic.Pointer[time.Time] // through the user's client
	lastDirect atomic.Pointer[directProbe]
	probes     atomic.Int32
	distance   distance

	// seesHandshake says that probeDirectly shows the steps of a new connection, and
	// judged that a wait has ended in silence.
	seesHandshake bool
	judged        atomic.Bool

	mu         sync.Mutex
	watching   int
	stopProbes context.CancelFunc
}

// directProbe is a direct probe that found no outage.
type directProbe struct {
	ended time.Time
	err   error // such as a refused password, or no file descriptor left
}

// noteReply notes that the server has answered a command.
func (w *watchdog) noteReply() {
	w.lastReply.Store(new(time.Now()))
	w.distance.forgetProgress()
	if !w.link.reached.Load() {
		w.link.reached.Store(true)
	}
}

// firstCheck is how long after its start a wait should be given to watch.
func (w *watchdog) firstCheck() time.Duration {
	return w.link.timeout / roundsPerTimeout * firstRound
}

// watch returns nil when done is closed, or else the reason to give up a wait
// that began at start. Once the wait is slow although the server answers others,
// whenSlow is asked in each round for a reason to give up.
func (w *watchdog) watch(done <-chan struct{}, start time.Time, whenSlow func() error) error {
	defer w.startProbes()()
	timeout := w.link.timeout
	rounds := w.link.newRounds()
	defer rounds.stop()

	silent, silentSince := 0, start
	if replied := w.lastReply.Load(); replied != nil && replied.After(start) {
		silentSince = *replied
	}
	for round := firstRound; ; {
		counts, open := rounds.next(done)
		if !open {
			return nil
		}
		if counts {
			round++
			silent++
		}
		if replied := w.lastReply.Load(); replied != nil && replied.After(silentSince) {
			if replied.Sub(silentSince) > timeout && silent >= silentRounds {
				round = firstRound // That was a handshake, and no slow reply.
			}
			silent, silentSince = 0, *replied
		}
		waited, answersOthers := time.Since(start), silent < silentRounds && silentSince.After(start)
		switch {
		case silent >= silentRounds && time.Since(silentSince)-w.timeToConnect() >= timeout:
			w.judged.Store(true)
			return w.explainSilence(silentSince)
		case waited/longestWait >= timeout && answersOthers:
			return fmt.Errorf("%w: it answers others, but not this call in %v", ErrBusy, waited.Round(time.Millisecond))
		case waited/longestWait >= timeout:
			return fmt.Errorf("%w: the process is too busy to tell in %v whether it answers", ErrBusy, waited.Round(time.Millisecond))
		case round >= slowWait*roundsPerTimeout && answersOthers:
			if cause := whenSlow(); cause != nil {
				return cause
			}
		}
	}
}

// timeToConnect is how much of a silence may be the handshake of a new connection.
// The client's has about twice the round trips of a direct probe's. Where that
// cannot be measured, the first wait allows for a distant server.
func (w *watchdog) timeToConnect() time.Duration {
	if !w.seesHandshake && w.lastReply.Load() == nil && !w.judged.Load() && !w.distance.dialed.Load() {
		return (blindWait - 1) * w.link.timeout
	}
	return 2 * w.distance.get()
}

// direct returns a way to the server whose progress counts as a sign of life.
func (w *watchdog) direct(options *redis.Options, checkTLS bool) direct {
	return direct{link: w.link, options: options, checkTLS: checkTLS, distance: &w.distance}
}

// explainSilence returns the reason why the user's client has had no reply since the given time.
func (w *watchdog) explainSilence(since time.Time) error {
	direct := w.lastDirect.Load()
	switch {
	case w.probe == nil:
		return fmt.Errorf("%w: no reply in %v", ErrBusy, w.link.timeout)
	case direct == nil || direct.ended.Before(since):
		return fmt.Errorf("%w: no reply in %v", ErrDown, w.link.timeout)
	case direct.err != nil:
		return fmt.Errorf("no reply in %v, and on a new connection: %w", w.link.timeout, w.link.explain(direct.err))
	}
	return fmt.Errorf("%w: it answers on a new connection, but the client's own were all in use or dead for %v",
		ErrBusy, w.link.timeout)
}

// startProbes has the server probed until every caller has called stop.
func (w *watchdog) startProbes() (stop func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watching++; w.watching == 1 {
		ctx, cancel := context.WithCancel(context.Background())
		w.stopProbes = cancel
		w.distance.forgetProgress()
		go w.keepProbing(ctx)
	}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.watching--; w.watching == 0 {
			w.stopProbes()
		}
	}
}

// keepProbing probes whenever the server has been quiet for a while. It does not
// wait for a probe, whose connection may be the only dead one.
func (w *watchdog) keepProbing(ctx context.Context) {
	ticker := time.NewTicker(w.firstCheck())
	defer ticker.Stop()
	for {
		if replied := w.lastReply.Load(); replied == nil || time.Since(*replied) >= w.firstCheck()/2 {
			w.launchProbes(ctx)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

func (w *watchdog) launchProbes(ctx context.Context) {
	if w.probeDirectly != nil {
		go func() {
			if err := w.probeDirectly(ctx); ctx.Err() == nil && w.link.rulesOutOutage(err) {
				w.lastDirect.Store(&directProbe{ended: time.Now(), err: err})
			}
		}()
	}
	// Cancelling does not interrupt go-redis's read, so these are counted.
	if w.probe != nil && w.probes.Load() < maxProbes {
		w.probes.Add(1)
		go func() {
			defer w.probes.Add(-1)
			ctx, cancel := w.link.withGrace(ctx)
			defer cancel()
			if w.link.answered(w.probe(ctx)) {
				w.noteReply()
			}
		}()
	}
}

// answered reports whether a command's error shows a server that works.
func (l *Link) answered(err error) bool {
	return err == nil || isReply(err) && l.faultOf(err) == faultOther
}

// runWatched waits for f until ctx ends or w gives up. f may outlive it.
func runWatched[T any](ctx context.Context, w *watchdog, f func(context.Context) (T, error)) (T, error) {
	var (
		value, zero T
		err         error
		start       = time.Now()
		gaveUp      = make(chan error, 1)
	)
	running, finish := context.WithCancel(ctx)
	defer finish()
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		value, err = f(running)
	}()
	timer := time.AfterFunc(w.firstCheck(), func() {
		if cause := w.watch(running.Done(), start, func() error { return errSlowReply }); cause != nil {
			gaveUp <- cause
		}
	})
	defer timer.Stop()

	select {
	case <-returned:
		if err == nil || ctx.Err() == nil {
			return value, w.link.explain(err)
		}
	case cause := <-gaveUp:
		return zero, cause
	case <-ctx.Done():
	}
	return zero, ctx.Err()
}

// runUnprobed runs a command that belongs to no lane. Nothing probes its server, so its
// silence is never an outage.
func runUnprobed[T any](ctx context.Context, l *Link, f func(context.Context) (T, error)) (T, error) {
	return runWatched(ctx, &watchdog{link: l}, f)
}
