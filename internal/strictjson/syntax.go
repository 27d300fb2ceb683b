package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	jsonSpace   = " \t\r\n"
	curlyQuotes = "“”„‟‘’‚«»"
)

// yamlStart matches a document marker, a list item or an unquoted key, after any comments.
var yamlStart = regexp.MustCompile(`^(?:\s*#.*\n)*\s*(---|%YAML|-\s|[\pL_][\pL\d_-]*:\s)`)

// checkSyntax returns nil if data is JSON in UTF-8. Otherwise its error gives the
// line and column of the first mistake, and what stands there.
func checkSyntax(data []byte) error {
	at, mistake := firstMistake(data)
	if mistake == "" {
		return nil
	}
	line := 1 + bytes.Count(data[:at], []byte("\n"))
	column := 1 + utf8.RuneCount(data[lineStart(data, at):at])
	return fmt.Errorf("line %d, column %d: %s", line, column, mistake)
}

func firstMistake(data []byte) (at int, mistake string) {
	for i, r := range string(data) {
		// A file in UTF-16 has zero bytes.
		if r == 0 || r == utf8.RuneError && !bytes.HasPrefix(data[i:], []byte("\uFFFD")) {
			return i, fmt.Sprintf("the byte 0x%02X is not UTF-8 text: save the file with that encoding", data[i])
		}
	}
	if json.Valid(data) {
		return 0, ""
	}
	end := len(bytes.TrimRight(data, jsonSpace))
	if end == 0 {
		return 0, "the file is empty"
	}
	if match := yamlStart.FindSubmatchIndex(data); match != nil {
		return match[2], fmt.Sprintf("%q looks like YAML, not JSON: read it with a YAML library", restOfLine(data, match[2]))
	}
	// A Decoder, unlike Unmarshal, tells an early end from a bad last character.
	decoder := json.NewDecoder(bytes.NewReader(data))
	err := decoder.Decode(new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return describe(data, max(0, int(syntax.Offset)-1), syntax.Error())
	}
	if err != nil {
		return end, "the text ends too soon: a quote, ] or } is missing"
	}
	extra := bytes.TrimLeft(data[decoder.InputOffset():], jsonSpace)
	return describe(data, len(data)-len(extra), "there is more after the end of the JSON")
}

// describe names the mistake that stopped the parser at the given byte. It falls
// back on the parser's own reason.
func describe(data []byte, at int, reason string) (int, string) {
	r, _ := utf8.DecodeRune(data[at:])
	before := bytes.TrimRight(data[:at], jsonSpace)
	switch {
	case (r == ']' || r == '}') && bytes.HasSuffix(before, []byte(",")):
		return len(before) - 1, fmt.Sprintf("a trailing comma before %c: remove it", r)
	case r == '#' || bytes.HasPrefix(data[at:], []byte("//")) || bytes.HasPrefix(data[at:], []byte("/*")):
		return at, fmt.Sprintf("a comment, %q: JSON has no comments", restOfLine(data, at))
	case strings.ContainsRune(curlyQuotes, r):
		return at, fmt.Sprintf(`a curly quote, %c: use a straight one, "`, r)
	case r == '\'':
		return at, `a single quote: use a double one, "`
	case r == '\u00A0' || r == '\u202F':
		return at, fmt.Sprintf("a no-break space, %U: use an ordinary space", r)
	case r >= utf8.RuneSelf && isSpace(r):
		return at, fmt.Sprintf("an unusual or invisible space, %U: remove it", r)
	}
	// A string that a curly quote should have closed runs on, and fails later in its line.
	start := lineStart(data, at)
	if i := bytes.LastIndexAny(data[start:at], curlyQuotes); i >= 0 && closesString.Match(data[start+i:at]) {
		return describe(data, start+i, reason)
	}
	if r >= utf8.RuneSelf { // The parser's reason would show only the first byte.
		reason = fmt.Sprintf("invalid character %q", r)
	}
	return at, fmt.Sprintf("%s, at %q", reason, restOfLine(data, at))
}

// closesString matches one character that is followed by what follows a string.
var closesString = regexp.MustCompile(`^.\s*([:,\]}]|$)`)

func lineStart(data []byte, at int) int { return bytes.LastIndexByte(data[:at], '\n') + 1 }

func restOfLine(data []byte, at int) string {
	line, _, _ := bytes.Cut(data[at:], []byte("\n"))
	return excerpt(bytes.TrimRight(line, jsonSpace))
}

// isSpace includes the spaces of no width, which unicode.IsSpace leaves out.
func isSpace(r rune) bool {
	return unicode.IsSpace(r) || strings.ContainsRune("\u180E\u200B\u2060\uFEFF", r)
}
