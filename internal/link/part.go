package link

import (
	"context"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

const (
	// maxWeight bounds the keys of a merged command, and so how long one script
	// call keeps Redis from its other clients.
	maxWeight = 128

	// maxWords bounds a merged command, its name included. ElastiCache Serverless
	// takes no more than 3,999.
	maxWords = 3998
)

// part is the calls that share one Redis command.
type part struct {
	calls []*call
	request
	cmd *redis.Cmd

	retries    int          // after a broken connection or a redirect
	mayHaveRun bool         // an earlier try got no reply
	byKey      bool         // it is sent as one command for each key
	pieces     []*redis.Cmd // those commands
}

// merge puts calls that can share a command into the same part. Unless oneSlot is
// set, a part has one hash tag.
func merge(calls []*call, oneSlot bool) []*part {
	if !oneSlot {
		slices.SortFunc(calls, func(a, b *call) int { return strings.Compare(hashTag(a.key), hashTag(b.key)) })
	}
	var parts []*part
	start, total := 0, 0
	for i, c := range calls {
		weight, merges := c.command.weight(c.op)
		if i == 0 || !merges || total+weight > maxWeight || !oneSlot && hashTag(c.key) != hashTag(calls[start].key) {
			parts = append(parts, new(part))
			start, total = i, 0
		}
		parts[len(parts)-1].calls = calls[start : i+1]
		total += weight
	}
	return prepare(parts)
}

// prepare writes each part's command, and halves the parts that are too long.
func prepare(parts []*part) []*part {
	for i := 0; i < len(parts); {
		p := parts[i]
		p.request = p.calls[0].command.prepare(p.calls)
		if half := len(p.calls) / 2; len(p.words) > maxWords && half > 0 {
			parts = slices.Replace(parts, i, i+1, &part{calls: p.calls[:half]}, &part{calls: p.calls[half:]})
		} else {
			i++
		}
	}
	return parts
}

// separate returns a part for each of p's calls.
func (p *part) separate() []*part {
	alone := make([]*part, len(p.calls))
	for i, c := range p.calls {
		c.command.orphan(c.op) // Some of the command may have run.
		alone[i] = &part{calls: p.calls[i : i+1]}
	}
	return prepare(alone)
}

// queue adds p's command to a pipeline.
func (p *part) queue(ctx context.Context, pipe redis.Pipeliner) {
	if !p.byKey {
		_ = pipe.Process(ctx, p.cmd) // It only queues.
		return
	}
	p.pieces = p.pieces[:0]
	for _, key := range p.words[1:] {
		p.pieces = append(p.pieces, pipe.Do(ctx, p.words[0], key))
	}
}

// joinPieces gives p the reply that its command would have had in one piece:
// lists are joined, and numbers added.
func (p *part) joinPieces() {
	var (
		list []any
		sum  int64
	)
	for _, piece := range p.pieces {
		if err := piece.Err(); err != nil {
			p.cmd.SetErr(err)
			return
		}
		switch reply := piece.Val().(type) {
		case []any:
			list = append(list, reply...)
			p.cmd.SetVal(list)
		case int64:
			sum += reply
			p.cmd.SetVal(sum)
		}
	}
}

func hashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}
