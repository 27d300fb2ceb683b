//go:build !unix

package child

import "errors"

// Freeze needs Unix signals.
func (*Process) Freeze() error { return errors.ErrUnsupported }

// Thaw needs Unix signals.
func (*Process) Thaw() error { return errors.ErrUnsupported }
