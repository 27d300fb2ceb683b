// Package postgres starts a throwaway PostgreSQL server on loopback.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// EnvBinDir is the environment variable that names the directory of initdb and postgres.
// Without it they are looked for in PATH, and then where Debian puts them.
const EnvBinDir = "REDISCAPS_POSTGRES_BIN"

// Server is one PostgreSQL server. It does not sync to disk, so it survives a restart but no power cut.
type Server struct {
	Addr string

	binDir, dir, port string
	account           *syscall.Credential // nil unless we are root, whom PostgreSQL refuses
	cmd               *exec.Cmd
	proc              *child.Process
}

// Start creates a database in a temporary directory and waits until it answers.
func Start(ctx context.Context) (_ *Server, err error) {
	s := &Server{}
	if s.binDir, err = findBinDir(); err != nil {
		return nil, err
	}
	if s.Addr, s.port, err = child.FreeAddr(); err != nil {
		return nil, err
	}
	if s.dir, err = os.MkdirTemp("", "postgres-"); err != nil {
		return nil, err
	}
	if err := s.create(ctx); err != nil {
		s.Stop()
		return nil, fmt.Errorf("starting PostgreSQL: %w", err)
	}
	return s, nil
}

func findBinDir() (string, error) {
	if dir := os.Getenv(EnvBinDir); dir != "" {
		return dir, nil
	}
	if path, err := exec.LookPath("initdb"); err == nil {
		return filepath.Dir(path), nil
	}
	if dirs, _ := filepath.Glob("/usr/lib/postgresql/*/bin"); len(dirs) > 0 {
		return dirs[len(dirs)-1], nil
	}
	return "", errors.New("PostgreSQL not found: install it, or set " + EnvBinDir)
}

func (s *Server) create(ctx context.Context) error {
	if os.Geteuid() == 0 {
		if err := s.handOver("nobody"); err != nil {
			return err
		}
	}
	initdb := s.command("initdb", "--username=postgres", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8")
	if output, err := initdb.CombinedOutput(); err != nil {
		return fmt.Errorf("initdb: %w\n%s", err, output)
	}
	return s.Up(ctx)
}

func (s *Server) handOver(name string) error {
	account, err := user.Lookup(name)
	if err != nil {
		return err
	}
	uid, uidErr := strconv.ParseUint(account.Uid, 10, 32)
	gid, gidErr := strconv.ParseUint(account.Gid, 10, 32)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return err
	}
	s.account = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return os.Chown(s.dir, int(uid), int(gid))
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.binDir, program), append(args, "-D", filepath.Join(s.dir, "data"))...)
	cmd.Dir = s.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.account}
	return cmd
}

// Up starts the server unless it runs, and waits until it answers.
func (s *Server) Up(ctx context.Context) error {
	if s.proc != nil {
		return nil
	}
	log, err := os.Create(filepath.Join(s.dir, "postgres.log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	s.cmd = s.command("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-F", "-N", "600")
	s.cmd.Stderr = log
	if s.proc, err = child.Start(s.cmd); err != nil {
		return err
	}
	err = child.Await(30*time.Second, func() error {
		conn, err := pgx.Connect(ctx, url(s.Addr))
		if err != nil {
			return err
		}
		return conn.Close(ctx)
	})
	if err != nil {
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%w\n%s", err, output)
	}
	return nil
}

// Down aborts every session and shuts the server down. The data stays, for Up.
func (s *Server) Down() {
	if s.proc == nil {
		return
	}
	_ = s.cmd.Process.Signal(syscall.SIGINT) // fails only if it has ended already
	<-s.proc.Exited()
	s.proc = nil
}

// Stop shuts the server down and removes its data.
func (s *Server) Stop() {
	s.Down()
	_ = os.RemoveAll(s.dir) // at worst a temporary directory stays
}

// Connect returns a pool of at most size connections to the server at addr.
func Connect(ctx context.Context, addr string, size int) (*pgxpool.Pool, error) {
	return pgxpool.New(ctx, url(addr)+"&pool_max_conns="+strconv.Itoa(size))
}

func url(addr string) string { return "postgres://postgres@" + addr + "/postgres?sslmode=disable" }
