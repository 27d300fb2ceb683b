// Package markdown prints tables.
package markdown

import (
	"fmt"
	"strings"
)

// Heading starts a section on standard output with a table of the given columns.
func Heading(title string, columns ...string) {
	fmt.Printf("\n### %s\n\n", title)
	Row(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

// Row prints one row at once, so that a long run shows its progress.
func Row(cells ...string) {
	fmt.Println("| " + strings.Join(cells, " | ") + " |")
}
