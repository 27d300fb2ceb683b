package link

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

const (
	slotCount = 16384

	// slotMapLife is how long a slotMap is used before it is read again.
	slotMapLife = 10 * time.Second
)

// slotMap tells which node holds a key, for a cluster client that hides its
// nodes, as an AutoPipeliner does. It only picks the lane: the client still
// routes each command.
type slotMap struct {
	link    *Link
	ranges  atomic.Pointer[[]slotRange]
	expires atomic.Pointer[time.Time]
	reads   flight.Group[struct{}, error]
}

type slotRange struct {
	first, last int
	addr        string
}

// read asks some node for the map.
func (m *slotMap) read(ctx context.Context) error {
	slots, err := m.link.client.ClusterSlots(ctx).Result()
	if err != nil {
		return err
	}
	var ranges []slotRange
	for _, s := range slots {
		if len(s.Nodes) > 0 {
			ranges = append(ranges, slotRange{first: s.Start, last: s.End, addr: s.Nodes[0].Addr})
		}
	}
	m.ranges.Store(&ranges)
	m.expires.Store(new(time.Now().Add(slotMapLife)))
	return nil
}

// refresh reads the map again in the background. If that fails, the old map
// serves for another slotMapLife.
func (m *slotMap) refresh() {
	m.expires.Store(new(time.Now().Add(slotMapLife)))
	m.reads.Join(struct{}{}, func() error {
		_, err := runUnprobed(context.Background(), m.link, func(ctx context.Context) (struct{}, error) { return struct{}{}, m.read(ctx) })
		return err
	})
}

// addr returns the address of key's primary, or "" if it has none. The map must
// have been read.
func (m *slotMap) addr(key string) string {
	if time.Now().After(*m.expires.Load()) {
		m.refresh()
	}
	slot := slotOf(key)
	for _, r := range *m.ranges.Load() {
		if r.first <= slot && slot <= r.last {
			return r.addr
		}
	}
	return ""
}

// slotOf returns key's Cluster slot, which is a CRC-16 (XMODEM) of its hash tag.
func slotOf(key string) int {
	var crc uint16
	for _, b := range []byte(hashTag(key)) {
		crc ^= uint16(b) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
	}
	return int(crc % slotCount)
}
