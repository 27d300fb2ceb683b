package redistest

import (
	"reflect"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// AutoPipeliner returns what client's method of that name does: AutoPipeline or
// AsyncAutoPipeline. It skips the test on a go-redis that has neither, such as
// the oldest that go.mod allows. CI runs the tests on a new one too.
func AutoPipeliner(t *testing.T, client redis.UniversalClient, method string) redis.UniversalClient {
	t.Helper()
	if !reflect.ValueOf(client).MethodByName("AutoPipeline").IsValid() {
		t.Skipf("go-redis %s has no AutoPipeliner", redis.Version())
	}
	results := reflect.ValueOf(client).MethodByName(method).Call(nil)
	require.Nil(t, results[1].Interface())
	auto, ok := reflect.TypeAssert[redis.UniversalClient](results[0])
	require.True(t, ok)
	return auto
}
