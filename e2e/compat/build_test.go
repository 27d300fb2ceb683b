package compat_test

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	library  = "github.com/rediscaps/rediscaps"
	checkout = "../.."
)

// release names a build of the worker.
type release string

const (
	released release = "released"
	today    release = "today"
)

// buildDir holds the two workers, and the source of the released commit.
var buildDir string

func (r release) binary() string { return filepath.Join(buildDir, string(r)) }
func releasedSource() string     { return filepath.Join(buildDir, "source") }

func TestMain(m *testing.M) {
	if os.Getenv(redisproc.EnvBinary) == "" {
		m.Run() // Every test skips.
		return
	}
	err := buildWorkers()
	code := 1
	if err == nil {
		code = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, "building the workers:", err)
	}
	_ = os.RemoveAll(buildDir) // at worst a temporary directory stays
	os.Exit(code)
}

func buildWorkers() (err error) {
	if buildDir, err = os.MkdirTemp("", "compat-"); err != nil {
		return err
	}
	commit, err := os.ReadFile(filepath.Join(checkout, ".ci/released"))
	if err != nil {
		return err
	}
	archive, modfile := filepath.Join(buildDir, "source.tar"), filepath.Join(buildDir, "go.mod")
	for _, command := range [][]string{
		{"git", "-C", checkout, "archive", "--prefix=source/", "-o", archive, strings.TrimSpace(string(commit))},
		{"tar", "-x", "-f", archive, "-C", buildDir},
		{"cp", "go.mod", "go.sum", buildDir},
		{"go", "mod", "edit", "-replace", library + "=" + releasedSource(), modfile},
		{"go", "build", "-modfile", modfile, "-mod=mod", "-tags", string(released), "-o", released.binary(), "./cmd/worker"},
		{"go", "build", "-o", today.binary(), "./cmd/worker"},
	} {
		if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, output)
		}
	}
	return nil
}

func needsServer(t *testing.T) {
	t.Helper()
	if os.Getenv(redisproc.EnvBinary) == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	t.Parallel()
}

// Two workers of one release would pass every other test.
func TestEachWorkerIsBuiltFromItsOwnSource(t *testing.T) {
	needsServer(t)
	sources := map[release]string{}
	for _, r := range []release{released, today} {
		info, err := buildinfo.ReadFile(r.binary())
		require.NoError(t, err)
		for _, dep := range info.Deps {
			if dep.Path == library {
				sources[r] = dep.Replace.Path
			}
		}
	}
	require.Equal(t, map[release]string{released: releasedSource(), today: checkout}, sources)
}
