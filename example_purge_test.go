package rediscaps_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
)

// A tenant has left: its requests are turned away, and its rows are deleted.
func ExamplePurgeTenant() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx := context.Background()
	users, err := rediscaps.NewHashStore[User](rdb, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, tenant := range []string{"acme", "globex"} {
		if err := users.Set(ctx, tenant, "1", User{Name: "Ann"}); err != nil {
			log.Fatal(err)
		}
	}

	if err := rediscaps.PurgeTenant(ctx, rdb, "shop", "acme"); err != nil {
		log.Fatal(err) // Some keys may be left, so call it again.
	}
	fmt.Println(users.GetMany(ctx, "acme", "1"))
	fmt.Println(users.GetMany(ctx, "globex", "1"))
	// Output:
	// map[] <nil>
	// map[1:{Ann}] <nil>
}
