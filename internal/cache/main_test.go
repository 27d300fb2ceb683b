package cache_test

import (
	"testing"

	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
