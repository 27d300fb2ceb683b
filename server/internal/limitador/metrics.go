package limitador

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const (
	namespaceLabel = "limitador_namespace"
	limitLabel     = "limit_name"

	// Clients choose namespaces and labels, so those are bounded.
	maxSeries      = 10_000
	maxLabels      = 32
	maxLabelLength = 256

	// separator is in no valid UTF-8.
	separator = "\xff"
)

// metrics has Limitador's. It collects the counters itself, since the names of their
// labels can differ from one request to the next.
type metrics struct {
	options *options
	store   *storage.Store
	known   func(namespace string) bool
	custom  atomic.Pointer[map[string]*limits.Text]
	latency prometheus.Summary // nil in memory

	mu     sync.RWMutex
	series map[labels]*series
}

// labels name a series.
type labels struct {
	namespace string
	custom    string // names and values in turn, each after a separator
	limit     string
	hasLimit  bool
}

type series struct{ authorizedCalls, limitedCalls, authorizedHits atomic.Uint64 }

func newMetrics(o *options, store *storage.Store, known func(string) bool) *metrics {
	m := &metrics{options: o, store: store, known: known, series: map[labels]*series{}}
	m.custom.Store(new(map[string]*limits.Text))
	if o.storage.kind != inMemory {
		m.latency = prometheus.NewSummary(prometheus.SummaryOpts{
			Name: "datastore_latency", Help: "Seconds that ShouldRateLimit took to decide.",
			Objectives: map[float64]float64{0.5: 0.05, 0.9: 0.01, 0.95: 0.005, 0.99: 0.001, 0.999: 0.0001},
		})
	}
	return m
}

// setCustomLabels takes the contents of the file of labels.
func (m *metrics) setCustomLabels(_ context.Context, data []byte) error {
	custom, err := limits.ParseLabels(data)
	if err == nil {
		m.custom.Store(&custom)
	}
	return err
}

func (m *metrics) observeLatency(start time.Time) { m.latency.Observe(time.Since(start).Seconds()) }

// decided counts a decision, and the hits that a grant has added.
func (m *metrics) decided(c *call, refusing *limits.Limit, hits uint64) {
	l := m.labelsOf(c)
	if refusing == nil {
		s := m.find(l)
		s.authorizedCalls.Add(1)
		s.authorizedHits.Add(unsigned(amountOf(hits)))
		return
	}
	if l.hasLimit = m.options.limitNameInLabels; l.hasLimit && refusing.Name != nil {
		l.limit = *refusing.Name
	}
	m.find(l).limitedCalls.Add(1)
}

// counted counts the hits of a report.
func (m *metrics) counted(c *call) {
	m.find(m.labelsOf(c)).authorizedHits.Add(unsigned(amountOf(c.delta)))
}

func (m *metrics) labelsOf(c *call) labels {
	l, custom := labels{namespace: c.namespace}, *m.custom.Load()
	if len(l.namespace) > maxLabelLength && !m.known(l.namespace) {
		l.namespace = clip(l.namespace)
	}
	if len(custom) == 0 && m.options.defaultLabels == nil {
		return l
	}
	values := map[string]string{}
	if m.options.defaultLabels != nil {
		given := m.options.defaultLabels.Eval(&c.input)
		for _, name := range slices.Sorted(maps.Keys(given))[:min(len(given), maxLabels)] {
			values[labelName(name)] = given[name]
		}
	}
	for name, text := range custom {
		if value, ok, _ := text.Eval(&c.input); ok {
			values[labelName(name)] = value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		// To Prometheus, an empty label is the same as none.
		if name != "" && values[name] != "" {
			l.custom += separator + name + separator + clip(values[name])
		}
	}
	return l
}

// labelName returns a name that Prometheus takes, or "" for one that is reserved.
func labelName(name string) string {
	name = strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' {
			return r
		}
		return '_'
	}, clip(name))
	if name != "" && name[0] <= '9' {
		name = "_" + name
	}
	if name == namespaceLabel || name == limitLabel || strings.HasPrefix(name, "__") {
		return ""
	}
	return name
}

func clip(text string) string {
	return strings.ToValidUTF8(strings.Clone(text[:min(len(text), maxLabelLength)]), "")
}

// find returns the series with the labels. When there are too many, a new one
// keeps only the labels that come from the limits file.
func (m *metrics) find(l labels) *series {
	m.mu.RLock()
	s := m.series[l]
	m.mu.RUnlock()
	if s != nil {
		return s
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.series) >= maxSeries {
		if l.custom = ""; !m.known(l.namespace) {
			l.namespace = ""
		}
	}
	if m.series[l] == nil {
		m.series[l] = new(series)
	}
	return m.series[l]
}

// Describe sends nothing, which lets the labels vary.
func (m *metrics) Describe(chan<- *prometheus.Desc) {}

// Collect is part of [prometheus.Collector].
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	send := func(name, help string, kind prometheus.ValueType, value float64, labels prometheus.Labels) {
		desc := prometheus.NewDesc(name, help, nil, labels)
		metric, err := prometheus.NewConstMetric(desc, kind, value)
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
	var partitioned float64
	if m.options.storage.kind == onRedisCached && m.store.Ready(context.Background()) != nil {
		partitioned = 1
	}
	send("limitador_up", "1 while the server runs.", prometheus.GaugeValue, 1, nil)
	send("datastore_partitioned", "1 while redis_cached cannot reach Redis.", prometheus.GaugeValue, partitioned, nil)
	if m.latency != nil {
		m.latency.Collect(out)
	}

	m.mu.RLock()
	all := maps.Clone(m.series)
	m.mu.RUnlock()
	for l, s := range all {
		count := func(name, help string, n *atomic.Uint64) {
			if n.Load() > 0 {
				send(name, help, prometheus.CounterValue, float64(n.Load()), l.pairs())
			}
		}
		count("authorized_calls", "Calls that were within their limits.", &s.authorizedCalls)
		count("limited_calls", "Calls that were refused.", &s.limitedCalls)
		count("authorized_hits", "Hits that were counted.", &s.authorizedHits)
	}
}

func (l labels) pairs() prometheus.Labels {
	pairs := prometheus.Labels{namespaceLabel: l.namespace}
	if l.hasLimit {
		pairs[limitLabel] = l.limit
	}
	for pair := range slices.Chunk(strings.Split(l.custom, separator)[1:], 2) {
		pairs[pair[0]] = pair[1]
	}
	return pairs
}
