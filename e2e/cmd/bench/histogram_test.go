package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestQuantilesAreWithinOnePercent(t *testing.T) {
	for _, unit := range []time.Duration{time.Nanosecond, time.Microsecond, time.Second} {
		var odd, even histogram
		for i := range time.Duration(500) {
			odd.add((2*i + 1) * unit)
			even.add((2*i + 2) * unit)
		}
		odd.merge(&even)
		require.InEpsilon(t, 10*unit, odd.quantile(0.01), 0.01)
		require.InEpsilon(t, 500*unit, odd.quantile(0.5), 0.01)
		require.InEpsilon(t, 990*unit, odd.quantile(0.99), 0.01)
	}
}
