package rediscaps_test

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"log"
	"math"
	"time"

	"github.com/rediscaps/rediscaps"
)

type gobCodec struct{}

func (gobCodec) Marshal(value any) ([]byte, error) {
	var data bytes.Buffer
	err := gob.NewEncoder(&data).Encode(value)
	return data.Bytes(), err
}

func (gobCodec) Unmarshal(data []byte, into any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(into)
}

// gob keeps a NaN, which JSON cannot.
func ExampleCodec() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx := context.Background()

	averages, err := rediscaps.NewHashStore[float64](rdb, rediscaps.HashConfig{
		Namespace: "shop", Name: "averages", TTL: time.Hour, Codec: gobCodec{},
		Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(averages.Set(ctx, "acme", "rating", math.NaN()))
	fmt.Println(averages.Get(ctx, "acme", "rating"))
	// Output:
	// <nil>
	// NaN <nil>
}
