// This program has capsfile read a limit.
package main

import (
	"log"
	"os"
	"time"

	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

func main() {
	if err := os.WriteFile("limits.yaml", []byte("- {namespace: shop, name: calls, max: 60, window: 1 minute}\n"), 0o600); err != nil {
		log.Fatal(err)
	}
	limits, err := capsfile.Load("limits.yaml")
	if err != nil {
		log.Fatal(err)
	}
	if len(limits) != 1 || limits[0].Max != 60 || limits[0].Window != time.Minute {
		log.Fatalf("read %+v", limits)
	}
}
