package store_test

import (
	"math/rand/v2"
	"testing"
	"time"
	_ "time/tzdata" // The zones must not depend on the machine.

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

var calendars = []store.Calendar{{Days: 1}, {Days: 7}, {Months: 1}, {Months: 12}}

// Between them, their clocks change at midnight, by half an hour, and by a whole day.
var zones = []string{
	"UTC", "Europe/Berlin", "America/New_York", "America/Sao_Paulo", "America/Havana",
	"Australia/Lord_Howe", "Asia/Kathmandu", "Pacific/Apia",
}

// wallClock returns what a clock in at's zone shows, as a time in UTC.
func wallClock(at time.Time) time.Time {
	_, offset := at.Zone()
	return at.UTC().Add(time.Duration(offset) * time.Second)
}

// beginsPeriod reports whether a period begins on the date.
func beginsPeriod(c store.Calendar, anchor, date time.Time) bool {
	lastOfMonth := date.AddDate(0, 0, 1).Day() == 1
	rightDay := date.Day() == anchor.Day() || lastOfMonth && date.Day() < anchor.Day()
	switch c {
	case store.Calendar{Days: 7}:
		return date.Weekday() == anchor.Weekday()
	case store.Calendar{Months: 1}:
		return rightDay
	case store.Calendar{Months: 12}:
		return rightDay && date.Month() == anchor.Month()
	}
	return true
}

// momentsShowing tries every offset, for the moments at which the zone's clocks show
// wall. If they skip it, that is when they would have shown it.
func momentsShowing(wall time.Time, zone *time.Location) (moments []int64) {
	var skipped time.Time
	for offset := 15 * time.Hour; offset >= -13*time.Hour; offset -= 15 * time.Minute {
		at := wall.Add(-offset).In(zone)
		if shown := wallClock(at); shown.Equal(wall) {
			moments = append(moments, at.UnixMilli())
		} else if shown.Before(wall) {
			skipped = at.Add(wall.Sub(shown))
		}
	}
	if moments == nil {
		return []int64{skipped.UnixMilli()}
	}
	return moments
}

// walk goes day by day from the given one, and returns the first boundary that
// it wants. Where the clocks show its time twice, it has both moments.
func walk(c store.Calendar, anchor time.Time, from int64, days int, wanted func(moment int64) bool) (moments []int64) {
	wall := wallClock(anchor)
	date := time.UnixMilli(from).UTC().Truncate(24*time.Hour).AddDate(0, 0, -3*days).Add(wall.Sub(wall.Truncate(24 * time.Hour)))
	for ; ; date = date.AddDate(0, 0, days) {
		if !beginsPeriod(c, anchor, date) {
			continue
		}
		all := momentsShowing(date, anchor.Location())
		for _, moment := range all {
			if wanted(moment) {
				moments = append(moments, moment)
			}
		}
		if len(moments) >= len(all) { // Otherwise the boundary may be the other moment.
			return moments
		}
	}
}

// randomMoment favours the ends of months and the changes of the clocks.
func randomMoment(random *rand.Rand, zone *time.Location) time.Time {
	at := time.Date(2005+random.IntN(30), time.Month(1+random.IntN(12)), 1, 0, 0, 0, 0, zone)
	switch _, change := at.ZoneBounds(); {
	case random.IntN(3) == 0:
		at = at.AddDate(0, 0, random.IntN(31))
	case random.IntN(2) == 0 && !change.IsZero() && change.Year() < 2036:
		at = change.AddDate(0, 0, -random.IntN(2))
	default:
		at = at.AddDate(0, 0, -random.IntN(4))
	}
	return at.Add(time.Duration(random.IntN(13)-6)*30*time.Minute - time.Duration(random.IntN(2))*time.Millisecond)
}

func TestPeriodsMatchAWalkThroughTheCalendar(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, name := range zones {
		zone, err := time.LoadLocation(name)
		require.NoError(t, err)
		for range 1000 {
			c, anchor, now := calendars[random.IntN(len(calendars))], randomMoment(random, zone), randomMoment(random, zone).UnixMilli()
			about := []any{"%+v from %v at %v", c, anchor, time.UnixMilli(now).In(zone)}
			after := func(moment int64) []int64 {
				return walk(c, anchor, moment, 1, func(m int64) bool { return m > moment })
			}

			period, nextEnd := c.Period(anchor, now, store.Period{})
			require.Contains(t, walk(c, anchor, now, -1, func(m int64) bool { return m <= now }), period.Start, about...)
			require.Contains(t, after(now), period.End, about...)

			// The periods leave no gap, and each is the same from any moment in it.
			next, _ := c.Period(anchor, period.End, period)
			require.Equal(t, store.Period{Start: period.End, End: nextEnd}, next, about...)
			for _, underWay := range []store.Period{{}, period} {
				again, _ := c.Period(anchor, period.End-1, underWay)
				require.Equal(t, period, again, about...)
			}

			anchor = randomMoment(random, zone)
			moved, _ := c.Period(anchor, now, period)
			if moved.Start != period.Start { // The new anchor has ended it already.
				require.GreaterOrEqual(t, moved.Start, period.End-(period.End-period.Start)/10, about...)
			}
			require.Contains(t, after(max(now, period.End-(period.End-period.Start)/10-1)), moved.End, about...)
		}
	}
}
