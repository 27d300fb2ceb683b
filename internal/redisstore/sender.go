package redisstore

import (
	"strconv"
	"sync"

	"github.com/rediscaps/rediscaps/internal/store"
)

// senderPool lends each command a sender: a name under which lua/replay.lua
// records the command on the counters that it charges.
//
// A sender comes back only with its command's reply. So when a counter has seen a
// sender's command, all earlier ones have run, and one record is enough. A sender
// whose reply never came is not used again, and its record stays to tell whether
// the command ran.
type senderPool struct {
	mu   sync.Mutex
	idle []store.Delivery // The last in is the first out, so that few are in use.
}

// take returns a sender with the number of its next command.
func (p *senderPool) take() store.Delivery {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return store.Delivery{Sender: newID(), Command: 1}
	}
	next := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	next.Command++
	return next
}

// answered takes back the sender of a command that has run.
func (p *senderPool) answered(command store.Delivery) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, command)
}

// appendSender adds the name of a sender's field, as JSON.
func appendSender(text []byte, sender uint64) []byte {
	return append(strconv.AppendUint(append(text, `"s:`...), sender, 32), '"', ',')
}

// appendCommand begins the input of a script that records its steps.
func appendCommand(text []byte, command store.Delivery) []byte {
	return appendNumber(appendNumber(appendSender(text, command.Sender), command.Command), newNonce())
}
