// Package proxy is a loopback TCP proxy that makes a network slow, lossy or dead.
//
// Toxiproxy cannot repeat a command, and delays with Go's timers, which can be a millisecond late.
package proxy

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Faults says what the proxy does to the traffic. The zero value passes it on untouched.
type Faults struct {
	Delay  time.Duration // added to everything that a client sends, and so to each round trip
	Jitter time.Duration // up to this much more, so that connections overtake each other

	// DropReplies is the share of replies that are lost with their connection, after the command ran.
	DropReplies float64

	// Repeat is the share of Redis commands that run a second time, up to RepeatWithin later.
	Repeat       float64
	RepeatWithin time.Duration

	// BlackHole holds all traffic and closes nothing. As with TCP, it arrives once the hole is gone.
	BlackHole bool
}

// Proxy forwards the connections that it accepts to one server.
type Proxy struct {
	Addr string

	Dropped, Repeated atomic.Int64 // replies and commands so far

	target string
	faults atomic.Pointer[Faults]
	stop   context.CancelFunc
	tasks  sync.WaitGroup
}

// Start listens on a free loopback port and forwards to target, until Stop or the end of ctx.
func Start(ctx context.Context, target string) (*Proxy, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{Addr: listener.Addr().String(), target: target}
	p.Set(Faults{})
	ctx, p.stop = context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	p.tasks.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.tasks.Go(func() { p.serve(ctx, client) })
		}
	})
	return p, nil
}

// Set replaces the faults, for open connections too.
func (p *Proxy) Set(f Faults) { p.faults.Store(&f) }

// Stop closes every connection and waits for the proxy's goroutines.
func (p *Proxy) Stop() {
	p.stop()
	p.tasks.Wait()
}

// dial returns a connection to the server that is closed when ctx ends.
func (p *Proxy) dial(ctx context.Context) (net.Conn, error) {
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.target)
	if err == nil {
		context.AfterFunc(ctx, func() { _ = server.Close() })
	}
	return server, err
}

type packet struct {
	data []byte
	due  time.Time
}

func (p *Proxy) serve(proxyCtx context.Context, client net.Conn) {
	ctx, hangUp := context.WithCancel(proxyCtx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = client.Close() })
	server, err := p.dial(ctx)
	if err != nil {
		return
	}

	// Reading goes on while earlier packets wait, so that a delay adds latency and caps no throughput.
	inTransit := make(chan packet, 256)
	p.tasks.Go(func() {
		defer close(inTransit)
		var commands splitter
		each(client, func(data []byte) bool {
			f := p.faults.Load()
			for command := range commands.feed(data) {
				if rand.Float64() < f.Repeat {
					p.repeat(proxyCtx, bytes.Clone(command), rand.N(f.RepeatWithin+1))
				}
			}
			select {
			case inTransit <- packet{bytes.Clone(data), time.Now().Add(f.Delay + rand.N(f.Jitter+1))}:
				return true
			case <-ctx.Done():
				return false
			}
		})
	})
	p.tasks.Go(func() {
		defer hangUp()
		each(server, func(data []byte) bool {
			if rand.Float64() < p.faults.Load().DropReplies {
				p.Dropped.Add(1)
				return false
			}
			return p.pass(ctx, client, data)
		})
	})

	timer, err := newTimer()
	if err != nil {
		return
	}
	defer timer.close()
	// What a client sent before it gave up is still delivered.
	for packet := range inTransit {
		if timer.sleep(time.Until(packet.due)) != nil || !p.pass(ctx, server, packet.data) {
			return
		}
	}
}

// each calls handle with whatever conn delivers, until one of them fails.
func each(conn net.Conn, handle func([]byte) bool) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := conn.Read(buffer)
		if err != nil || !handle(buffer[:n]) {
			return
		}
	}
}

func (p *Proxy) pass(ctx context.Context, to net.Conn, data []byte) bool {
	for p.faults.Load().BlackHole && ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	_, err := to.Write(data)
	return err == nil
}

// repeat runs command again on a connection of its own, as a retry that was stuck in the network would.
func (p *Proxy) repeat(ctx context.Context, command []byte, after time.Duration) {
	p.tasks.Go(func() {
		ctx, hangUp := context.WithCancel(ctx)
		defer hangUp()
		select {
		case <-time.After(after):
		case <-ctx.Done():
			return
		}
		server, err := p.dial(ctx)
		if err != nil || !p.pass(ctx, server, command) {
			return
		}
		if _, err := server.Read(make([]byte, 1)); err == nil {
			p.Repeated.Add(1)
		}
	})
}
