package api

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestANullAmountIsNamedAndChangesNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, a, b *replica) {
		const id = `"id": "job"`
		a.want(200, "POST /v1/reserve", acme("ai", id, tokens("40")))
		for member, want := range map[string]string{
			`"amount": null`:  `"amount" is null`,
			`"amounts": null`: `"amounts" is null`,
			tokens("null"):    `"amounts" "tokens" must be a whole number`,
		} {
			for _, route := range []string{"commit", "cancel", "reserve", "spend", "record", "release"} {
				assert.Contains(t, bodyOf[Problem](t, b.want(400, "POST /v1/"+route, acme("ai", id, member))).Detail, want)
			}
		}
		assert.Equal(t, [2]int64{0, 40}, a.tokens())
		b.want(200, "POST /v1/commit", acme("ai", id, tokens("7")))
		assert.Equal(t, [2]int64{7, 0}, a.tokens())
	})
}
