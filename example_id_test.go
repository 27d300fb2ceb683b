package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
)

func exampleBudget() *rediscaps.CountLimiter {
	return exampleLimiter(rediscaps.Limit{Namespace: "ai", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"})
}

func printTokensUsed(ai *rediscaps.CountLimiter) {
	counters, err := ai.Counters(context.Background(), rediscaps.For("acme"))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(counters[0].Used, "used")
}

// A client's retry is refused, and costs nothing.
func ExampleRequest_ID() {
	ctx, ai := context.Background(), exampleBudget()

	req := rediscaps.For("acme").ID("call-17").NFor("tokens", 300)
	fmt.Println(ai.Spend(ctx, req))
	fmt.Println(ai.Spend(ctx, req))
	// Output:
	// <nil>
	// rediscaps: duplicate request: "call-17" has already been charged
}

// An API reserves for a job, and a worker in any process ends it.
func ExampleCountLimiter_Resume() {
	ctx, ai := context.Background(), exampleBudget()
	runJob := func(held *rediscaps.Reservation) error { return held.Report("tokens", 250) }

	req := rediscaps.For("acme").ID("job-4").NFor("tokens", 400).Lease(6 * time.Hour)
	_, err := ai.Reserve(ctx, req) // in the API, before the job is queued
	if err != nil {
		log.Fatal(err)
	}

	worker := func() error {
		held, err := ai.Resume(ctx, req)
		if errors.Is(err, rediscaps.ErrNotFound) { // An earlier try was cancelled.
			held, err = ai.Reserve(ctx, req)
		}
		if duplicate, ok := errors.AsType[*rediscaps.DuplicateError](err); ok && !duplicate.Running {
			return nil // The job is done.
		} else if err != nil {
			return err
		}
		if err := runJob(held); err != nil {
			return errors.Join(err, held.Cancel(ctx))
		}
		return errors.Join(held.Commit(ctx), ai.Drain(ctx))
	}
	fmt.Println(worker(), worker()) // The queue delivers it twice.
	printTokensUsed(ai)
	// Output:
	// <nil> <nil>
	// 250 used
}

// Usage that has happened is booked even past the limit, and can be given back.
func ExampleCountLimiter_Record() {
	ctx, ai, happened := context.Background(), exampleBudget(), time.Now()

	event := rediscaps.For("acme").ID("event-9")
	err := ai.Record(ctx, event.NFor("tokens", 1500).At(happened))
	if err != nil {
		log.Fatal(err)
	}
	printTokensUsed(ai)

	if err := ai.Refund(ctx, event); err != nil {
		log.Fatal(err)
	}
	printTokensUsed(ai)
	// Output:
	// 1500 used
	// 0 used
}

// A stream asks before each chunk, and so stops at the budget.
func ExampleCountLimiter_Use() {
	ctx, ai := context.Background(), exampleBudget()
	chunks, send := make([][30]string, 100), func([30]string) {}

	err := ai.Do(ctx, rediscaps.For("acme").NFor("tokens", 100), func(ctx context.Context) error {
		for _, chunk := range chunks {
			if err := ai.Use(ctx, "tokens", int64(len(chunk))); err != nil {
				return err
			}
			send(chunk)
		}
		return nil
	})
	fmt.Println(rediscaps.StatusCode(err))
	printTokensUsed(ai)
	// Output:
	// 402
	// 990 used
}
