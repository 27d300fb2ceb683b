// Command modproxy adds one module, at one commit, to a directory that Go can
// use as a GOPROXY.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

func main() {
	repo := flag.String("repo", "", "the top `directory` of a git clone")
	dir := flag.String("dir", ".", "the module's `directory` within the clone")
	version := flag.String("version", "", "the commit's pseudo-`version`")
	out := flag.String("out", "", "the proxy's `directory`")
	flag.Parse()
	if err := publish(*repo, path.Clean(*dir), *version, *out); err != nil {
		fmt.Fprintln(os.Stderr, "modproxy:", err)
		os.Exit(1)
	}
}

func publish(repo, dir, version, out string) error {
	if repo == "" || version == "" || out == "" {
		return errors.New("-repo, -version and -out are required")
	}
	repo, err := filepath.Abs(repo)
	if err != nil {
		return err
	}
	modulePath, files, err := build(repo, dir, version)
	if err != nil {
		return err
	}
	escaped, err := module.EscapePath(modulePath)
	if err != nil {
		return err
	}
	target := filepath.Join(out, escaped, "@v")
	if err := os.MkdirAll(target, 0o750); err != nil {
		return err
	}
	for extension, content := range files {
		if err := os.WriteFile(filepath.Join(target, version+extension), content, 0o600); err != nil {
			return err
		}
	}
	return writeList(target)
}

// writeList lets Go find the latest version here. Without a list it would ask
// the next proxy about a module that is not published.
func writeList(target string) error {
	entries, err := os.ReadDir(target)
	if err != nil {
		return err
	}
	var list bytes.Buffer
	for _, entry := range entries {
		if version, ok := strings.CutSuffix(entry.Name(), ".info"); ok {
			list.WriteString(version + "\n")
		}
	}
	return os.WriteFile(filepath.Join(target, "list"), list.Bytes(), 0o600)
}

// build returns the module's path, and the proxy's files by their extensions.
func build(repo, dir, version string) (modulePath string, files map[string][]byte, err error) {
	commit, err := module.PseudoVersionRev(version)
	if err != nil {
		return "", nil, err
	}
	committed, err := module.PseudoVersionTime(version)
	if err != nil {
		return "", nil, err
	}
	info, err := json.Marshal(struct {
		Version string
		Time    time.Time
	}{version, committed})
	if err != nil {
		return "", nil, err
	}

	object := commit + ":" + path.Join(dir, "go.mod")
	show := exec.Command("git", "-C", repo, "cat-file", "blob", object) //nolint:gosec // the caller's own arguments, and no shell
	show.Stderr = os.Stderr
	goMod, err := show.Output()
	if err != nil {
		return "", nil, fmt.Errorf("reading %s: %w", object, err)
	}
	modulePath = modfile.ModulePath(goMod)

	if dir == "." {
		dir = ""
	}
	var archive bytes.Buffer
	if err := zip.CreateFromVCS(&archive, module.Version{Path: modulePath, Version: version}, repo, commit, dir); err != nil {
		return "", nil, err
	}
	return modulePath, map[string][]byte{".info": info, ".mod": goMod, ".zip": archive.Bytes()}, nil
}
