package main

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"net/url"
	"strings"

	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"
)

//go:embed schema.sql
var schema string

// database is one pool for handlers and for the limiters' callbacks.
//
// Never call a limiter while holding a transaction or open rows. The call may
// wait for Counter, and Counter for the very connection that is held.
type database struct{ *sql.DB }

// openDatabase opens a PostgreSQL URL or an SQLite file, and makes the tables.
func openDatabase(ctx context.Context, source string) (database, error) {
	driver, connections := "pgx", 16
	switch scheme, _, isURL := strings.Cut(source, "://"); {
	case !isURL:
		driver, connections = "sqlite", 1 // SQLite has one writer at a time.
		source = "file:" + url.PathEscape(source) + "?_pragma=foreign_keys(1)&_pragma=busy_timeout(5000)&_pragma=journal_mode(WAL)"
	case scheme != "postgres" && scheme != "postgresql":
		return database{}, fmt.Errorf("the URL's scheme is %q, and not postgres", scheme)
	}
	db, err := sql.Open(driver, source)
	if err != nil {
		return database{}, err
	}
	db.SetMaxOpenConns(connections)
	db.SetMaxIdleConns(connections)
	if _, err := db.ExecContext(ctx, schema); err != nil {
		return database{}, errors.Join(err, db.Close())
	}
	return database{db}, nil
}

// transact runs write in a transaction. A client who hangs up can abort the
// statements but not the commit, so that by the time transact returns, the
// write has either landed or never will. The limiters' guarantee needs that.
func (db database) transact(ctx context.Context, write func(*sql.Tx) error) error {
	tx, err := db.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // It does nothing after Commit.
	if err := write(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// change runs one statement in a transaction. It returns [sql.ErrNoRows] if no
// row was changed.
func (db database) change(ctx context.Context, statement string, args ...any) error {
	return db.transact(ctx, func(tx *sql.Tx) error { return changeIn(ctx, tx, statement, args...) })
}

func changeIn(ctx context.Context, tx *sql.Tx, statement string, args ...any) error {
	result, err := tx.ExecContext(ctx, statement, args...)
	if err != nil {
		return err
	}
	changed, err := result.RowsAffected()
	if err == nil && changed == 0 {
		return sql.ErrNoRows
	}
	return err
}
