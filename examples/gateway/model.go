package main

import (
	"context"
	"iter"
	"strings"
	"time"
)

// model yields an answer's tokens. It stops after an error, and gives one when ctx ends.
type model func(ctx context.Context, c completion) iter.Seq2[string, error]

const (
	fakeAnswerTokens = 60
	fakeTokenDelay   = 50 * time.Millisecond
)

// fakeModel repeats the prompt's words for three seconds, or until max_tokens.
func fakeModel(ctx context.Context, c completion) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		words := strings.Fields(c.Prompt)
		for i := range int(min(c.MaxTokens, fakeAnswerTokens)) {
			select {
			case <-ctx.Done():
				yield("", context.Cause(ctx))
				return
			case <-time.After(fakeTokenDelay):
			}
			if !yield(words[i%len(words)], nil) {
				return
			}
		}
	}
}
