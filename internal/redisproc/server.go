// Package redisproc starts throwaway Redis deployments on loopback, for tests and benchmarks.
// It works with Redis 6.2 and later, and with Valkey.
package redisproc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// EnvBinary is the environment variable that names the redis-server binary to test with.
const EnvBinary = "REDISCAPS_REDIS_SERVER"

const (
	startTimeout = 30 * time.Second
	portTries    = 5
)

var errPortTaken = errors.New("port taken")

// Server is one redis-server process. Its methods must not be called concurrently with Restart.
type Server struct {
	Addr string // host:port
	Dir  string // holds its snapshot, its AOF and its log

	binary string
	args   []string
	proc   *child.Process
}

// Start starts binary on a free port and waits until it answers. The args are options such as
// "--appendonly", "yes". Nothing is persisted unless they ask for it.
func Start(binary string, args ...string) (*Server, error) {
	return start(binary, "", slices.Concat([]string{
		"--save", "", "--appendonly", "no", "--repl-diskless-sync-delay", "0",
	}, args))
}

// start gives the server a config file of its own, since a Sentinel keeps its state there.
func start(binary, config string, args []string) (*Server, error) {
	dir, err := os.MkdirTemp("", "redisproc-")
	if err != nil {
		return nil, err
	}
	configPath := filepath.Join(dir, "redis.conf")
	if err := os.WriteFile(configPath, []byte(config), 0o600); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	s := &Server{Dir: dir, binary: binary}
	for range portTries {
		var port string
		if s.Addr, port, err = child.FreeAddr(); err != nil {
			break
		}
		s.args = slices.Concat([]string{configPath}, args, []string{"--bind", "127.0.0.1", "--port", port, "--dir", dir})
		if err = s.launch(); !errors.Is(err, errPortTaken) {
			break
		}
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return s, nil
}

func (s *Server) launch() error {
	log, err := os.Create(filepath.Join(s.Dir, "redis.log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd := exec.Command(s.binary, s.args...)
	cmd.Stdout, cmd.Stderr = log, log
	proc, err := child.Start(cmd)
	if err != nil {
		return fmt.Errorf("redisproc: %w", err)
	}
	s.proc = proc

	var died error
	err = child.Await(startTimeout, func() error {
		select {
		case <-proc.Exited():
			died = errors.New("exited")
			return nil
		default:
			return s.answers()
		}
	})
	if err = errors.Join(err, died); err == nil {
		return nil
	}
	s.Kill()
	output, _ := os.ReadFile(log.Name())
	if strings.Contains(string(output), "already in use") {
		err = errPortTaken
	}
	return fmt.Errorf("redisproc: %s on %s: %w\n%s", s.binary, s.Addr, err, output)
}

// answers checks the process id too, since another test's server may have won the port.
func (s *Server) answers() error {
	// go-redis would log each refused connection.
	conn, err := (&net.Dialer{Timeout: time.Second}).Dial("tcp", s.Addr)
	if err != nil {
		return err
	}
	_ = conn.Close()

	info, err := s.Info()
	if _, refused := errors.AsType[redis.Error](err); refused {
		return nil // the args set a password or took INFO away
	}
	switch {
	case err != nil:
		return err
	case info["process_id"] != strconv.Itoa(s.proc.Pid()):
		return errPortTaken
	case info["loading"] == "1":
		return errors.New("loading")
	}
	return nil
}

// Do runs one command on a connection of its own, without retries.
func (s *Server) Do(args ...any) *redis.Cmd {
	client := redis.NewClient(&redis.Options{Addr: s.Addr, Protocol: 2, MaxRetries: -1, DialerRetries: 1, DisableIdentity: true})
	defer func() { _ = client.Close() }()
	return client.Do(context.Background(), args...)
}

// Info returns the fields of INFO.
func (s *Server) Info() (map[string]string, error) { return s.fields("INFO") }

func (s *Server) fields(command ...any) (map[string]string, error) {
	text, err := s.Do(command...).Text()
	if err != nil {
		return nil, err
	}
	fields := make(map[string]string)
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields, nil
}

// AwaitSync waits until s is a replica that has its primary's data.
func (s *Server) AwaitSync() error {
	return child.Await(startTimeout, func() error {
		info, err := s.Info()
		if err == nil && info["master_link_status"] != "up" {
			err = fmt.Errorf("%s is not in sync with a primary", s.Addr)
		}
		return err
	})
}

// Port returns the port of Addr.
func (s *Server) Port() string { return s.Addr[strings.LastIndexByte(s.Addr, ':')+1:] }

// Kill ends the process without letting it save. Its directory stays, for Restart.
func (s *Server) Kill() { s.proc.Kill() }

// Restart kills the process if it runs, and starts another on the same port and directory.
func (s *Server) Restart() error {
	s.Kill()
	return s.launch()
}

// Freeze stops the process with SIGSTOP: connections stay open and nothing is answered.
func (s *Server) Freeze() error { return s.proc.Freeze() }

// Thaw resumes a frozen process.
func (s *Server) Thaw() error { return s.proc.Thaw() }

// Stop kills the process and removes its directory. It may be called again.
func (s *Server) Stop() {
	s.Kill()
	_ = os.RemoveAll(s.Dir) // at worst a temporary directory stays
}

func addrs(servers []*Server) []string {
	all := make([]string, len(servers))
	for i, s := range servers {
		all[i] = s.Addr
	}
	return all
}

func stopAll(servers []*Server) {
	for _, s := range servers {
		s.Stop()
	}
}
