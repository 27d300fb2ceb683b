-- This is valid in both SQLite and PostgreSQL. Each primary key begins with what
-- a Counter selects by, so that a recount reads one tenant's rows only.

CREATE TABLE IF NOT EXISTS plans (
    name          TEXT PRIMARY KEY,
    projects      BIGINT, -- NULL is unlimited
    keys_per_user BIGINT,
    files         BIGINT,
    storage_bytes BIGINT,
    upload_bytes  BIGINT NOT NULL -- an upload is held in memory
);

INSERT INTO plans VALUES
    ('free',       3,    2,    10,   2097152,    1048576),
    ('pro',        100,  10,   1000, 1073741824, 16777216),
    ('enterprise', NULL, NULL, NULL, NULL,       67108864)
ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS tenants (
    name TEXT PRIMARY KEY,
    plan TEXT NOT NULL REFERENCES plans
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
