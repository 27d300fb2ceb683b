// Worker serves the methods of worker.Worker over net/rpc, on its standard input
// and output. Its argument is the address of Redis.
package main

import (
	"io"
	"log"
	"net/rpc"
	"os"

	"github.com/rediscaps/rediscaps/e2e/compat/internal/worker"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: worker HOST:PORT")
	}
	if err := rpc.Register(worker.New(os.Args[1])); err != nil {
		log.Fatal(err)
	}
	rpc.ServeConn(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
}
