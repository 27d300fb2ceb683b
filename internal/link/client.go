package link

import (
	"iter"
	"reflect"

	"github.com/redis/go-redis/v9"
)

// maxWrappers bounds the search through wrappers, which could form a cycle.
const maxWrappers = 8

// failoverAddr is the Addr of a failover client, whose Dialer asks the Sentinels first.
const failoverAddr = "FailoverClient"

// The clients are known by a method, which a wrapper that embeds one has too.
var (
	multiDBClient = reflect.TypeFor[interface{ ActiveDatabaseID() int }]()
	ringClient    = reflect.TypeFor[ring]()
	anyClient     = reflect.TypeFor[redis.UniversalClient]()
)

// MovesKeys reports whether client is or wraps a Ring or a MultiDBClient. When a
// server fails, those send its keys to another server that lacks their data.
func MovesKeys(client redis.UniversalClient) bool {
	for layer := range layers(client) {
		if layer.Type().Implements(multiDBClient) || layer.Type().Implements(ringClient) {
			return true
		}
	}
	return false
}

// optionsOf returns the options of the *redis.Client that client is or embeds,
// or nil.
func optionsOf(client redis.UniversalClient) *redis.Options {
	if single := layerOf[*redis.Client](client); single != nil {
		return single.Options()
	}
	return nil
}

// layerOf returns the T that client is or embeds, or the zero T.
func layerOf[T any](client redis.UniversalClient) (none T) {
	for layer := range layers(client) {
		if !layer.CanInterface() {
			break
		}
		if found, ok := reflect.TypeAssert[T](layer); ok {
			return found
		}
	}
	return none
}

// layers yields client, then the client that it wraps, and so on.
func layers(client redis.UniversalClient) iter.Seq[reflect.Value] {
	return func(yield func(reflect.Value) bool) {
		layer := reflect.ValueOf(client)
		for i := 0; i < maxWrappers && layer.IsValid() && yield(layer); i++ {
			layer = wrapped(reflect.Indirect(layer))
		}
	}
}

// wrapped returns the client that a struct embeds, or that an AutoPipeliner
// sends through. It returns the zero Value if there is none.
func wrapped(wrapper reflect.Value) reflect.Value {
	if wrapper.Kind() != reflect.Struct {
		return reflect.Value{}
	}
	for field, value := range wrapper.Fields() {
		if value.Kind() == reflect.Interface {
			value = value.Elem()
		}
		if (field.Anonymous || wrapper.Type().Name() == "AutoPipeliner") && value.IsValid() && value.Type().Implements(anyClient) {
			return value
		}
	}
	return reflect.Value{}
}

// wrapsCluster reports whether a ClusterClient is among client's layers.
func wrapsCluster(client redis.UniversalClient) bool {
	for layer := range layers(client) {
		if layer.Type().Implements(reflect.TypeFor[cluster]()) {
			return true
		}
	}
	return false
}
