DROP SCHEMA public CASCADE;
CREATE SCHEMA public;

CREATE TABLE plans (name text PRIMARY KEY, most bigint NOT NULL);
CREATE TABLE tenants (id int PRIMARY KEY, version bigint NOT NULL DEFAULT 0);
CREATE TABLE projects (id bigint PRIMARY KEY, tenant int NOT NULL, member int NOT NULL, strict bool NOT NULL);

CREATE TABLE runs (
  id bigint PRIMARY KEY, tenant int NOT NULL,
  began timestamptz NOT NULL DEFAULT clock_timestamp(), ended timestamptz, used bigint NOT NULL DEFAULT 0
);

-- No day laid out from this anchor ends during a trial.
CREATE TABLE subscription AS SELECT now() - interval '1 hour' AS anchor;

CREATE TABLE changes (seq bigserial PRIMARY KEY, tenant int, member int, project bigint, inserted bool, at timestamptz);

-- The lock is held until the commit, so changes are numbered in the order in
-- which they become visible. It checks nothing and refuses nothing.
CREATE FUNCTION log_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_advisory_xact_lock(0);
  INSERT INTO changes (tenant, member, project, inserted, at)
  VALUES (coalesce(NEW.tenant, OLD.tenant), coalesce(NEW.member, OLD.member), coalesce(NEW.id, OLD.id),
    TG_OP = 'INSERT', clock_timestamp());
  RETURN NULL;
END $$;

CREATE TRIGGER log_change AFTER INSERT OR DELETE ON projects FOR EACH ROW EXECUTE FUNCTION log_change();
