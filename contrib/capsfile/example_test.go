package capsfile_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

func ExampleLoad() {
	limits, err := capsfile.Load("testdata/limits.yaml")
	if err != nil {
		log.Fatal(err)
	}
	for _, limit := range limits {
		fmt.Println(limit.Namespace, limit.Name, limit.Max)
	}
	// Output:
	// shop projects 100
	// shop calls 6000
	// ai monthly 1000000
}

func ExampleWatch() {
	limits, err := capsfile.Load("limits.yaml")
	if err != nil {
		log.Fatal(err)
	}
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: limits})
	if err != nil {
		log.Fatal(err)
	}
	if err := capsfile.Watch(context.Background(), "limits.yaml", limiter.SetLimits); err != nil {
		log.Fatal(err)
	}
}
