package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rediscaps/rediscaps"
)

func TestARequestReadsBack(t *testing.T) {
	assert.EqualValues(t, 1, acme.Amount())
	req := acme.NFor("bytes", 1).N(2).NFor("bytes", 5).With("user", "ann").With("user", "")

	assert.Equal(t, "acme", req.Tenant())
	assert.Equal(t, []int64{2, 2, 5}, []int64{req.Amount(), req.AmountFor("files"), req.AmountFor("bytes")})
	user, ok := req.Attr("user")
	assert.True(t, ok)
	assert.Empty(t, user)
	_, ok = req.Attr("team")
	assert.False(t, ok)
}

func TestRequestsMadeFromOneDoNotChangeItOrEachOther(t *testing.T) {
	fresh := func() rediscaps.Request {
		return acme.With("a", "0").With("b", "0").With("a", "1").NFor("x", 1).NFor("x", 2)
	}
	base := fresh()
	first := base.With("c", "first").NFor("y", 3)
	base.With("c", "second").NFor("y", 4)
	base.With("b", "changed").NFor("x", 9).N(9)

	assert.Equal(t, fresh(), base)
	assert.Equal(t, fresh().With("c", "first").NFor("y", 3), first)
}
