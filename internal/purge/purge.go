// Package purge deletes all of one tenant's keys, whichever store wrote them.
//
// Nothing lists a tenant's keys, so it scans the one server that holds them, and
// deletes each page's matches before it asks for the next. SCAN returns every key
// that exists throughout. That includes the lease of a running load and the counter
// of a running recount, and neither stores its result once its key is gone.
package purge

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

const (
	// These keep each command to a millisecond or two of Redis's time.
	keysPerScan   = 500
	keysPerUnlink = 250

	// timeout is longer than a store's, since no request waits on a purge.
	timeout = 5 * time.Second

	maxScans = 3
)

var errServerChanged = errors.New("the tenant's keys moved to another server during the scan")

// Tenant deletes the keys of a tenant, which must not be empty. lua holds lua/*.lua.
func Tenant(ctx context.Context, client redis.UniversalClient, lua fs.FS, namespace, tenant string) error {
	if err := Prefix(ctx, client, lua, keys.TenantPrefix(namespace, tenant)); err != nil {
		return err
	}
	// What a tenant's IDs were charged on Global limits is recorded beside those.
	return Prefix(ctx, client, lua, keys.IDPrefix(namespace, tenant, true))
}

// Prefix deletes the keys that begin with prefix, which must include a whole hash tag.
func Prefix(ctx context.Context, client redis.UniversalClient, lua fs.FS, prefix string) (err error) {
	p := purge{link: link.New(client, timeout), script: link.NewScript(script.Source(lua, "scan")), prefix: prefix}
	for range maxScans {
		if err = p.scanAndDelete(ctx); !errors.Is(err, errServerChanged) {
			break
		}
	}
	return err
}

type purge struct {
	link   *link.Link
	script *link.Script
	prefix string // of the tenant's keys
}

func (p purge) scanAndDelete(ctx context.Context) error {
	for last := (&page{next: "0"}); ; {
		current := &page{purge: p, cursor: last.next}
		if err := link.Do(ctx, p.link, scanCommand, p.prefix, current); err != nil {
			return err
		}
		// A cursor means nothing to another server, which would skip keys.
		if current.cursor != "0" && current.server != last.server {
			return errServerChanged
		}
		if err := p.delete(ctx, current.keys); err != nil || current.next == "0" {
			return err
		}
		last = current
	}
}

func (p purge) delete(ctx context.Context, found []string) error {
	entries, markers := p.prefix+string(keys.Entry)+":", p.prefix+string(keys.Marker)+":"
	for some := range slices.Chunk(found, keysPerUnlink) {
		// A load that ends during the scan makes a new key, its entry's marker,
		// which the scan may miss.
		doomed := slices.Clone(some)
		for _, key := range some {
			if name, isEntry := strings.CutPrefix(key, entries); isEntry {
				doomed = append(doomed, markers+name)
			}
		}
		if err := link.Do(ctx, p.link, unlinkCommand, p.prefix, &doomed); err != nil {
			return err
		}
	}
	return nil
}

// page is one call of lua/scan.lua.
type page struct {
	purge  purge
	cursor string

	server, next string
	keys         []string
}

var scanCommand = &link.Command[page]{
	Script: func(p *page) *link.Script { return p.purge.script },
	Write: func(args *link.Args, pages []*page) {
		prefix := pages[0].purge.prefix // It is escaped, so it has no glob character.
		args.Key(prefix + "1")
		args.Key(prefix + "2")
		args.Add(pages[0].cursor, prefix+"*", keysPerScan)
	},
	Read: func(cmd *redis.Cmd, pages []*page) error {
		reply, err := cmd.StringSlice()
		if err != nil {
			return err
		}
		if len(reply) < 2 {
			return fmt.Errorf("the scan's reply has only %d values", len(reply))
		}
		pages[0].server, pages[0].next, pages[0].keys = reply[0], reply[1], reply[2:]
		return nil
	},
}

var unlinkCommand = &link.Command[[]string]{
	Name: "unlink",
	Write: func(args *link.Args, lists []*[]string) {
		for _, key := range *lists[0] {
			args.Key(key)
		}
	},
	Read: func(*redis.Cmd, []*[]string) error { return nil },
}
