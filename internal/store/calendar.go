package store

import "time"

// Calendar is the length of a budget's period: whole months, or else whole days.
type Calendar struct {
	Months, Days int
	Lifetime     bool // there is only one period
}

// lifetime is the one period of a Lifetime budget. Its start is not 0, which is no period's.
// Its end is near enough for a [time.Duration].
var lifetime = Period{Start: 1, End: time.Date(2200, time.January, 1, 0, 0, 0, 0, time.UTC).UnixMilli()}

// defaultAnchor is a Monday that began a year, so it suits every length.
var defaultAnchor = time.Date(2001, time.January, 1, 0, 0, 0, 0, time.UTC)

// Longest bounds the length. It has a day to spare for a change of the clocks.
func (c Calendar) Longest() time.Duration {
	if c.Lifetime {
		return Century
	}
	return time.Duration(31*c.Months+c.Days+1) * 24 * time.Hour
}

// boundary returns the start of the nth period after the anchor, in Unix
// milliseconds. It counts from the anchor, so that the 31st comes back after February.
func (c Calendar) boundary(anchor time.Time, n int) int64 {
	if n == 0 {
		return anchor.UnixMilli() // Its time of day may occur twice.
	}
	year, month, day := anchor.Date()
	month += time.Month(n * c.Months)
	day = min(day, time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC).Day()) + n*c.Days
	hour, minute, second := anchor.Clock()
	at := time.Date(year, month, day, hour, minute, second, anchor.Nanosecond(), anchor.Location())

	// If the clocks skip that time, take the one after the gap, which is on the right day.
	_, offset := at.Zone()
	wanted := time.Date(year, month, day, hour, minute, second, anchor.Nanosecond(), time.UTC)
	return max(at.UnixMilli(), wanted.UnixMilli()-int64(offset)*1000)
}

// index returns the number of the period that holds the given moment.
func (c Calendar) index(anchor time.Time, moment int64) int {
	const day, month = 86_400_000, 2_629_746_000 // in milliseconds, on average
	n := int((moment - anchor.UnixMilli()) / (int64(c.Months)*month + int64(c.Days)*day))
	for c.boundary(anchor, n) > moment {
		n--
	}
	for c.boundary(anchor, n+1) <= moment {
		n++
	}
	return n
}

// Period returns the period at the moment now, and the end of the one after it.
// The zero anchor is the UTC calendar's.
//
// underWay is the stored period, if any, with the end that it first had. After a change
// of anchor it goes on, to the first boundary that is at most a tenth of it before
// that end. So a small step back adds no period, and changes by turns don't add up.
func (c Calendar) Period(anchor time.Time, now int64, underWay Period) (period Period, nextEnd int64) {
	if c.Lifetime {
		return lifetime, lifetime.End + 1
	}
	if anchor.IsZero() {
		anchor = defaultAnchor
	}
	n := c.index(anchor, now)
	period.Start = c.boundary(anchor, n)
	if underWay.End != 0 {
		if last := c.index(anchor, underWay.End-(underWay.End-underWay.Start)/10-1); last >= n {
			n, period.Start = last, underWay.Start
		}
	}
	period.End = c.boundary(anchor, n+1)
	return period, c.boundary(anchor, c.index(anchor, period.End)+1)
}
