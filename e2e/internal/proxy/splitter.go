package proxy

import (
	"bytes"
	"iter"
	"strconv"
)

// splitter finds the Redis commands in a client's stream. In another protocol it finds none.
type splitter struct {
	pending []byte
	foreign bool
}

// feed yields the commands that data completes. Each is valid until the next call.
func (s *splitter) feed(data []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if s.foreign {
			return
		}
		s.pending = append(s.pending, data...)
		rest := s.pending
		for n := s.commandLen(rest); n > 0 && yield(rest[:n]); n = s.commandLen(rest) {
			rest = rest[n:]
		}
		s.pending = s.pending[:copy(s.pending, rest)]
	}
}

// commandLen returns the length of the array of strings that starts b, or 0 if it is incomplete.
func (s *splitter) commandLen(b []byte) int {
	args, end := s.header(b, '*')
	for ; args > 0; args-- {
		size, skip := s.header(b[end:], '$')
		if end += skip + size + len("\r\n"); skip == 0 || end > len(b) {
			return 0
		}
	}
	return end
}

// header returns the number in a line such as "$12\r\n" and the line's length, or zeros.
func (s *splitter) header(b []byte, kind byte) (number, length int) {
	if len(b) > 0 && b[0] != kind {
		s.foreign = true
		return 0, 0
	}
	line, _, complete := bytes.Cut(b, []byte("\r\n"))
	if !complete {
		return 0, 0
	}
	number, err := strconv.Atoi(string(line[1:]))
	if err != nil || number < 0 {
		s.foreign = true
		return 0, 0
	}
	return number, len(line) + len("\r\n")
}
