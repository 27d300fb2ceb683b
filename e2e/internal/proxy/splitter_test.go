package proxy

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSplitterFindsCommandsHoweverTheyAreCut(t *testing.T) {
	want := []string{"*1\r\n$4\r\nPING\r\n", "*3\r\n$3\r\nSET\r\n$0\r\n\r\n$6\r\n*1\r\n$1\r\n"}
	stream := []byte(strings.Join(want, ""))
	for size := 1; size <= len(stream); size++ {
		var s splitter
		var got []string
		for chunk := range slices.Chunk(stream, size) {
			for command := range s.feed(chunk) {
				got = append(got, string(command))
			}
		}
		require.Equal(t, want, got, "in chunks of %d", size)
	}
}

func TestSplitterKeepsNothingOfAnotherProtocol(t *testing.T) {
	var s splitter
	for range 3 {
		require.Empty(t, slices.Collect(s.feed([]byte("Q"))))
	}
	require.LessOrEqual(t, len(s.pending), 1)
}
