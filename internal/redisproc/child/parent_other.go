//go:build !linux

package child

import "os/exec"

// Only Linux has a parent-death signal.
func dieWithParent(*exec.Cmd) {}
