package rediscaps_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// endlessStream counts the bytes that it has given.
type endlessStream struct{ given int64 }

func (s *endlessStream) Read(p []byte) (int, error) {
	s.given += int64(len(p))
	return len(p), nil
}

func TestAStreamOfExactlyMaxPassesAndOneMoreFails(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	for name, shape := range map[string]func(io.Reader) io.Reader{
		"whole": func(r io.Reader) io.Reader { return r }, "byte by byte": iotest.OneByteReader, "EOF with data": iotest.DataErrReader,
	} {
		for _, most := range []int{0, 1, 512, 70_000} {
			p, text := rig.StartSizes(s, nil, rig.UploadLimit(int64(most))), strings.Repeat("x", most)
			read, err := io.ReadAll(p.ReaderOf(shape(strings.NewReader(text))))
			assert.NoError(t, err, name)
			assert.Len(t, read, most, name)

			read, err = io.ReadAll(p.ReaderOf(shape(strings.NewReader(text + "y"))))
			assert.ErrorIs(t, err, rediscaps.ErrTooLarge, name)
			assert.Len(t, read, most, name)
		}
	}
}

func TestALimitedReaderBehavesAsAReader(t *testing.T) {
	t.Parallel()
	for _, most := range []int64{5, rediscaps.Unlimited} {
		p := rig.StartSizes(rig.NewServer(t), nil, rig.UploadLimit(most))
		assert.NoError(t, iotest.TestReader(p.ReaderOf(strings.NewReader("hello")), []byte("hello")))
		_, err := io.ReadAll(p.ReaderOf(iotest.ErrReader(io.ErrUnexpectedEOF)))
		assert.Equal(t, io.ErrUnexpectedEOF, err)
	}
}

func TestAStreamsRefusalIsStickyAndReadsNoFurther(t *testing.T) {
	t.Parallel()
	p, source := rig.StartSizes(rig.NewServer(t), nil, rig.UploadLimit(100)), new(endlessStream)
	r := p.ReaderOf(source)
	_, refusal := io.Copy(io.Discard, r)
	var tooMany *http.MaxBytesError
	require.ErrorAs(t, refusal, &tooMany)
	assert.EqualValues(t, 100, tooMany.Limit)

	require.NoError(t, p.SetLimits([]rediscaps.Limit{rig.UploadLimit(1000)}))
	for _, size := range []int{0, 8} {
		n, err := r.Read(make([]byte, size))
		assert.Zero(t, n)
		assert.Same(t, refusal, err)
	}
	assert.EqualValues(t, 101, source.given)
	assert.Len(t, p.Events.Of(rediscaps.OpCheck, rediscaps.OutcomeRefused), 1)
}

func TestReadingAStreamCostsNoMemoryAndNoRoundTrip(t *testing.T) {
	p := rig.NewSizePlan(1 << 40).Start(rig.NewServer(t))
	r, buffer := p.ReaderOf(new(endlessStream)), make([]byte, 1<<20)
	assert.Empty(t, p.During(func() {
		assert.Zero(t, testing.AllocsPerRun(10_000, func() {
			if _, err := r.Read(buffer); err != nil {
				t.Error(err)
			}
		}))
	}))
}

func TestAStreamLooksForARaisedLimitBeforeItRefuses(t *testing.T) {
	t.Parallel()
	s, plan := rig.NewServer(t), rig.NewSizePlan(4)
	p := plan.Start(s)
	fits, tooLong := p.ReaderOf(strings.NewReader("12345678")), p.ReaderOf(strings.NewReader("123456789"))
	plan.Most.Store(8)
	s.Advance(rig.SizeRecheck)

	read, err := io.ReadAll(fits)
	require.NoError(t, err)
	assert.Equal(t, "12345678", string(read))
	grants := p.Events.Of(rediscaps.OpCheck, rediscaps.OutcomeGranted)
	require.Len(t, grants, 1)
	assert.EqualValues(t, 8, grants[0].Amount)

	read, err = io.ReadAll(tooLong)
	assert.ErrorContains(t, err, "the most is 8")
	assert.Equal(t, "12345678", string(read))
}

func TestAStreamKeepsItsLimitWhenNothingElseAnswers(t *testing.T) {
	t.Parallel()
	plan := rig.NewSizePlan(4)
	p := plan.Start(rig.NewServer(t))
	r := p.ReaderOf(strings.NewReader("12345"))
	p.SetDown(true)
	plan.Broken.Store(true)
	_, err := io.ReadAll(r)
	assert.ErrorIs(t, err, rediscaps.ErrTooLarge)
}
