package recipes

import (
	"log/slog"
	"os"

	"github.com/rediscaps/rediscaps"
)

// reloadOn reads the file again at each signal, as after signal.Notify(signals, syscall.SIGHUP).
func reloadOn(signals <-chan os.Signal, limiter *rediscaps.CountLimiter, path string, log *slog.Logger) {
	for range signals {
		if err := reload(limiter, path); err != nil {
			log.Error("the old limits stay in force", "file", path, "error", err)
		}
	}
}

func reload(limiter *rediscaps.CountLimiter, path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	limits, err := rediscaps.ParseLimits(data)
	if err != nil {
		return err
	}
	return limiter.SetLimits(limits)
}
