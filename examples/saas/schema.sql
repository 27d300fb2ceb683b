-- This is valid in both SQLite and PostgreSQL. Each primary key begins with what
-- a Counter selects by, so that a recount reads one tenant's rows only.

CREATE TABLE IF NOT EXISTS tenants (
    name TEXT PRIMARY KEY,
    plan TEXT NOT NULL -- "free", or one in limits.yaml
);

CREATE TABLE IF NOT EXISTS projects (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id     TEXT NOT NULL,
    name   TEXT NOT NULL,
    PRIMARY KEY (tenant, id)
);

CREATE TABLE IF NOT EXISTS audit_log (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    entry  TEXT NOT NULL,
    logged TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP
);

CREATE TABLE IF NOT EXISTS api_keys (
    tenant      TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    owner       TEXT NOT NULL,
    id          TEXT NOT NULL,
    secret_hash BYTEA NOT NULL,
    PRIMARY KEY (tenant, owner, id)
);

CREATE TABLE IF NOT EXISTS files (
    tenant  TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id      TEXT NOT NULL,
    size    BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (tenant, id)
);

-- Times are in Unix milliseconds.
CREATE TABLE IF NOT EXISTS exports (
    tenant  TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    ordered BIGINT NOT NULL,
    id      TEXT NOT NULL,
    PRIMARY KEY (tenant, ordered, id)
);

CREATE TABLE IF NOT EXISTS top_ups (
    tenant  TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id      TEXT NOT NULL,
    amount  BIGINT NOT NULL,
    starts  BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    PRIMARY KEY (tenant, id)
);
