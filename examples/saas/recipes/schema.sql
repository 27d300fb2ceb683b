-- Times are Unix milliseconds, which SQLite and PostgreSQL compare alike.

CREATE TABLE tenants (
    name       TEXT PRIMARY KEY,
    plan       TEXT NOT NULL,
    subscribed BIGINT NOT NULL
);

CREATE TABLE plan_limits (
    plan   TEXT NOT NULL,
    name   TEXT NOT NULL,
    amount BIGINT, -- NULL is unlimited
    PRIMARY KEY (plan, name)
);

-- Add-ons and raises, on top of the plan.
CREATE TABLE extras (
    tenant  TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    name    TEXT NOT NULL,
    amount  BIGINT NOT NULL,
    expires BIGINT -- NULL is never
);

CREATE TABLE projects (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id     TEXT NOT NULL,
    name   TEXT NOT NULL,
    PRIMARY KEY (tenant, id)
);

CREATE TABLE files (
    tenant  TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    project TEXT NOT NULL,
    id      TEXT NOT NULL,
    size    BIGINT NOT NULL,
    PRIMARY KEY (tenant, project, id)
);

CREATE TABLE machines (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id     TEXT NOT NULL,
    state  TEXT NOT NULL,
    PRIMARY KEY (tenant, id)
);

CREATE TABLE exports (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    ended  BIGINT NOT NULL
);
