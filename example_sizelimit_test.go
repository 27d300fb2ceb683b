package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// exampleFileSize returns a limit of 10 bytes for a file, unless the tenant has
// a plan that says otherwise.
func exampleFileSize(plans map[string]int64) (fileSize *rediscaps.SizeLimiter, stop func()) {
	rdb, stop := exampleRedis()
	fileSize, err := rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "file", Max: 10}},
		MaxFunc: func(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
			if bytes, ok := plans[key.Tenant]; ok {
				return bytes, nil
			}
			return limit.Max, nil
		},
		Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	return fileSize, stop
}

func ExampleSizeLimiter_Check() {
	fileSize, stop := exampleFileSize(nil)
	defer stop()

	for _, size := range []int64{10, 11} {
		fmt.Println(fileSize.Check(context.Background(), rediscaps.For("acme"), size))
	}
	// Output:
	// <nil>
	// rediscaps: too large: "file" in "shop" for tenant "acme": 11 bytes, and the most is 10
}

func ExampleSizeLimiter_Max() {
	fileSize, stop := exampleFileSize(map[string]int64{"globex": 5000})
	defer stop()

	fmt.Println(fileSize.Max(context.Background(), rediscaps.For("acme")))
	fmt.Println(fileSize.Max(context.Background(), rediscaps.For("globex")))
	// Output:
	// 10 <nil>
	// 5000 <nil>
}

func ExampleSizeLimiter_Reader() {
	fileSize, stop := exampleFileSize(nil)
	defer stop()

	file, err := fileSize.Reader(context.Background(), rediscaps.For("acme"), strings.NewReader("more than ten bytes"))
	if err != nil {
		log.Fatal(err)
	}
	n, err := io.Copy(io.Discard, file)
	fmt.Println(n, errors.Is(err, rediscaps.ErrTooLarge))
	// Output:
	// 10 true
}

func ExampleSizeLimiter_Refresh() {
	plans := map[string]int64{"acme": 5000}
	fileSize, stop := exampleFileSize(plans)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")
	fmt.Println(fileSize.Max(ctx, acme))

	plans["acme"] = 100
	if err := fileSize.Refresh(ctx, acme); err != nil {
		log.Fatal(err)
	}
	fmt.Println(fileSize.Max(ctx, acme))
	// Output:
	// 5000 <nil>
	// 100 <nil>
}

func ExampleSizeLimiter_Middleware() {
	fileSize, stop := exampleFileSize(nil)
	defer stop()

	tenantOf := func(r *http.Request) (rediscaps.Request, error) { return rediscaps.For(r.PathValue("tenant")), nil }
	store := func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			http.Error(w, "the upload failed", http.StatusBadRequest) // A 413, if the body was too large.
			return
		}
		w.WriteHeader(http.StatusCreated)
	}
	mux := http.NewServeMux()
	mux.Handle("POST /{tenant}/files", fileSize.Middleware(tenantOf)(http.HandlerFunc(store)))

	for _, body := range []string{"small", "more than ten bytes"} {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/acme/files", strings.NewReader(body)))
		fmt.Println(w.Code)
	}
	// Output:
	// 201
	// 413
}

// For uploads of unknown length, a SizeLimiter caps each file and a CountLimiter
// the tenant's total. The reservation grows a step ahead of the bytes stored, so
// uploads that race cannot pass the total together, and CommitN gives back what
// the last step did not use.
func ExampleSizeLimiter_totalBytes() {
	fileSize, stopSize := exampleFileSize(nil)
	defer stopSize()
	rdb, stop := exampleRedis()
	defer stop()
	files := capstest.NewTable()
	storage, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "bytes", Max: 20}},
		Counter: files.Counter, // SELECT coalesce(sum(size), 0) FROM files WHERE tenant = $1
		Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}

	// A real step is megabytes, and must arrive within the Lease, which each
	// Grow renews. Up to one step of the total can go unused.
	const step = 4
	upload := func(ctx context.Context, tenant rediscaps.Request, body io.Reader) error {
		file, err := fileSize.Reader(ctx, tenant, body)
		if err != nil {
			return err
		}
		reservation, err := storage.Reserve(ctx, tenant.N(step))
		if err != nil {
			return err
		}
		defer reservation.Cancel(ctx)

		var size int64
		for {
			n, err := io.CopyN(io.Discard, file, step) // to the blob store
			if size += n; errors.Is(err, io.EOF) {
				break
			}
			if err == nil {
				err = reservation.Grow(ctx, step)
			}
			if err != nil {
				return err
			}
		}
		files.Insert(tenant.N(size))
		return reservation.CommitN(ctx, size) // For a hard cap, delete the file on ErrOverrun.
	}

	for _, size := range []int{11, 9, 6, 7, 3} {
		err := upload(context.Background(), rediscaps.For("acme"), strings.NewReader(strings.Repeat("x", size)))
		fmt.Printf("%d bytes: %d, total %d\n", size, rediscaps.StatusCode(err), files.Total("acme"))
	}
	// Output:
	// 11 bytes: 413, total 0
	// 9 bytes: 200, total 9
	// 6 bytes: 200, total 15
	// 7 bytes: 402, total 15
	// 3 bytes: 200, total 18
}
