package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

type User struct{ Name string }

// exampleUsers returns a cache in which the tenant "acme" has the given users,
// with the ids "1", "2" and so on.
func exampleUsers(names ...string) (users *rediscaps.HashStore[User], stop func()) {
	rdb, stop := exampleRedis()
	users, err := rediscaps.NewHashStore[User](rdb, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, NotFoundTTL: time.Minute, Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	for i, name := range names {
		if err := users.Set(context.Background(), "acme", fmt.Sprint(i+1), User{name}); err != nil {
			log.Fatal(err)
		}
	}
	return users, stop
}

func ExampleHashStore_GetOrLoad() {
	users, stop := exampleUsers()
	defer stop()

	for range 2 {
		fmt.Println(users.GetOrLoad(context.Background(), "acme", "1", func(context.Context) (User, error) {
			fmt.Println("reading the database")
			return User{Name: "Ann"}, nil
		}))
	}
	// Output:
	// reading the database
	// {Ann} <nil>
	// {Ann} <nil>
}

// With a NotFoundTTL, requests for what does not exist spare the database too.
func ExampleHashStore_GetOrLoad_notFound() {
	users, stop := exampleUsers()
	defer stop()

	load := func(context.Context) (User, error) {
		fmt.Println("reading the database")
		return User{}, rediscaps.ErrNotFound // in place of sql.ErrNoRows
	}
	for range 2 {
		if _, err := users.GetOrLoad(context.Background(), "acme", "9", load); errors.Is(err, rediscaps.ErrNotFound) {
			fmt.Println("no such user")
		}
	}
	// Output:
	// reading the database
	// no such user
	// no such user
}

// A list page asks the database once, for the rows that are not cached.
func ExampleHashStore_GetOrLoadMany() {
	users, stop := exampleUsers("Ann")
	defer stop()

	load := func(_ context.Context, missing []string) (map[string]User, error) {
		fmt.Println("SELECT ... WHERE id IN", missing)
		return map[string]User{"2": {Name: "Bob"}}, nil // There is no user 3.
	}
	for range 2 {
		fmt.Println(users.GetOrLoadMany(context.Background(), "acme", []string{"1", "2", "3"}, load))
	}
	// Output:
	// SELECT ... WHERE id IN [2 3]
	// map[1:{Ann} 2:{Bob}] <nil>
	// map[1:{Ann} 2:{Bob}] <nil>
}

// Readers of an entry that is due get it at once, while it is loaded again.
func ExampleHashConfig_refreshAfter() {
	mini := miniredis.NewMiniRedis()
	if err := mini.Start(); err != nil {
		log.Fatal(err)
	}
	defer mini.Close()
	rdb := redis.NewClient(&redis.Options{Addr: mini.Addr()})
	defer func() { _ = rdb.Close() }()

	users, err := rediscaps.NewHashStore[User](rdb, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", Timeout: 10 * time.Second,
		TTL: time.Hour, RefreshAfter: 45 * time.Minute, MaxLoads: 16,
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	if err := users.Set(ctx, "acme", "1", User{Name: "Ann"}); err != nil {
		log.Fatal(err)
	}
	mini.FastForward(50 * time.Minute)

	reloading := make(chan string)
	fmt.Println(users.GetOrLoad(ctx, "acme", "1", func(context.Context) (User, error) {
		reloading <- "reading the database in the background"
		return User{Name: "Anna"}, nil
	}))
	fmt.Println(<-reloading)
	// Output:
	// {Ann} <nil>
	// reading the database in the background
}

func ExampleHashStore_Get() {
	users, stop := exampleUsers("Ann")
	defer stop()
	ctx := context.Background()

	fmt.Println(users.Get(ctx, "acme", "1"))
	_, err := users.Get(ctx, "globex", "1")
	fmt.Println(errors.Is(err, rediscaps.ErrMiss))
	// Output:
	// {Ann} <nil>
	// true
}

func ExampleHashStore_GetMany() {
	users, stop := exampleUsers("Ann", "Bob")
	defer stop()

	fmt.Println(users.GetMany(context.Background(), "acme", "1", "2", "3"))
	// Output:
	// map[1:{Ann} 2:{Bob}] <nil>
}

func ExampleHashStore_Set() {
	users, stop := exampleUsers("Ann")
	defer stop()

	if err := users.Set(context.Background(), "acme", "1", User{Name: "Anna"}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(users.Get(context.Background(), "acme", "1"))
	// Output:
	// {Anna} <nil>
}

func ExampleHashStore_SetTTL() {
	users, stop := exampleUsers()
	defer stop()
	ctx, guest := context.Background(), User{Name: "Guest"}

	fmt.Println(users.SetTTL(ctx, "acme", "guest", guest, 30*time.Second))
	fmt.Println(users.SetTTL(ctx, "acme", "guest", guest, 0)) // Nothing is cached for ever.
	// Output:
	// <nil>
	// rediscaps: misconfigured: the TTL 0s is not from 1ms to 10 years
}

// Delete comes after the write to the database.
func ExampleHashStore_Delete() {
	users, stop := exampleUsers("Ann")
	defer stop()
	ctx, row := context.Background(), User{Name: "Ann"}
	load := func(context.Context) (User, error) { return row, nil }

	row.Name = "Anna" // UPDATE users SET name = 'Anna'
	fmt.Println(users.GetOrLoad(ctx, "acme", "1", load))
	if err := users.Delete(ctx, "acme", "1"); err != nil {
		log.Fatal(err)
	}
	fmt.Println(users.GetOrLoad(ctx, "acme", "1", load))
	// Output:
	// {Ann} <nil>
	// {Anna} <nil>
}

func ExampleHashStore_Clear() {
	users, stop := exampleUsers("Ann", "Bob")
	defer stop()

	fmt.Println(users.Clear(context.Background(), "acme"))
	fmt.Println(users.GetMany(context.Background(), "acme", "1", "2"))
	// Output:
	// <nil>
	// map[] <nil>
}
