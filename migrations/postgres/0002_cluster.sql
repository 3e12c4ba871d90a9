-- What several nodes need in order to share one database. Only PostgreSQL has it.

CREATE FUNCTION now_ms() RETURNS BIGINT LANGUAGE sql AS
    $$ SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) $$;

-- A node renews its lease by counting `beats` up.
CREATE TABLE nodes (
    id      TEXT PRIMARY KEY,
    beats   BIGINT NOT NULL,
    beat_at BIGINT NOT NULL,
    lost    BIGINT NOT NULL,
    record  TEXT NOT NULL
);
CREATE INDEX sandboxes_by_node ON sandboxes (node, ended_at);
CREATE INDEX runs_by_node ON runs (node, expires_at);
CREATE INDEX templates_by_node ON templates (node);
CREATE INDEX stored_objects_by_tenant ON stored_objects (tenant);

-- Whose turn it is to change something. A node's rows go when it restarts or is lost.
CREATE TABLE turns (
    name  TEXT PRIMARY KEY,
    node  TEXT NOT NULL,
    token TEXT NOT NULL
);

-- What counts against a quota of running sandboxes. One sandbox may have several rows.
CREATE TABLE shares (
    token      TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    node       TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    vcpus      BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL
);
CREATE INDEX shares_by_tenant ON shares (tenant);

-- The bucket's index. An object is never written over: each upload has a `location` of its own.
CREATE TABLE objects (
    name       TEXT PRIMARY KEY,
    location   TEXT NOT NULL UNIQUE,
    node       TEXT NOT NULL,
    touched_at BIGINT NOT NULL
);

CREATE TABLE uploads (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    key_id     TEXT NOT NULL,
    bytes      BIGINT NOT NULL,
    sha256     TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE tickets (
    hash       TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    key_id     TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX tickets_by_tenant ON tickets (tenant);

-- Names the rows that nodes must read again, because they hold them in memory or have been given
-- them. `kind` is the table. Without a `node`, it is for all of them.
CREATE TABLE changes (
    serial BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    kind   TEXT NOT NULL,
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    node   TEXT,
    at     BIGINT NOT NULL
);

-- It runs at the commit, and its lock lasts to the commit's end. So serials appear in their order.
-- The arguments are the columns that hold the tenant, the name and, if there is one, the node.
CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed JSONB := to_jsonb(COALESCE(NEW, OLD));
BEGIN
    PERFORM pg_advisory_xact_lock(1, 0);
    INSERT INTO changes (kind, tenant, name, node, at)
    VALUES (TG_TABLE_NAME, changed ->> TG_ARGV[0], changed ->> TG_ARGV[1], changed ->> TG_ARGV[2], now_ms());
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON tenants INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION note_change('name', 'name');
CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON api_keys INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION note_change('tenant', 'id');
CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON secrets INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION note_change('tenant', 'name');
CREATE CONSTRAINT TRIGGER changed AFTER UPDATE OF state OR DELETE ON templates INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION note_change('tenant', 'id');
CREATE CONSTRAINT TRIGGER changed AFTER INSERT ON audit_chains INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION note_change('tenant', 'chain');
CREATE CONSTRAINT TRIGGER changed AFTER UPDATE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.node <> OLD.node AND NEW.ended_at IS NULL)
    EXECUTE FUNCTION note_change('tenant', 'id', 'node');
CREATE CONSTRAINT TRIGGER changed AFTER UPDATE ON runs INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.node <> OLD.node AND NEW.expires_at IS NULL)
    EXECUTE FUNCTION note_change('tenant', 'id', 'node');

-- A node whose lease has passed on can neither write anything as its own nor be given anything.
CREATE FUNCTION need_lease() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM nodes WHERE id = NEW.node AND lost = 1) THEN
        RAISE 'node % has lost its lease', NEW.node USING ERRCODE = 'BW001';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER leased BEFORE INSERT OR UPDATE OF node ON sandboxes FOR EACH ROW EXECUTE FUNCTION need_lease();
CREATE TRIGGER leased BEFORE INSERT OR UPDATE OF node ON runs FOR EACH ROW EXECUTE FUNCTION need_lease();
CREATE TRIGGER leased BEFORE INSERT ON templates FOR EACH ROW EXECUTE FUNCTION need_lease();
CREATE TRIGGER leased BEFORE INSERT ON turns FOR EACH ROW EXECUTE FUNCTION need_lease();
CREATE TRIGGER leased BEFORE INSERT ON shares FOR EACH ROW EXECUTE FUNCTION need_lease();
CREATE TRIGGER leased BEFORE INSERT ON objects FOR EACH ROW EXECUTE FUNCTION need_lease();

-- In a cluster, snapshots and paused sandboxes are in `stored_objects` too. They leave it in the
-- write that frees their space.
CREATE FUNCTION release_storage() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM stored_objects WHERE id = OLD.id;
    RETURN NULL;
END $$;
CREATE TRIGGER released AFTER DELETE ON snapshots FOR EACH ROW EXECUTE FUNCTION release_storage();
CREATE TRIGGER released AFTER UPDATE ON sandboxes
    FOR EACH ROW WHEN (NEW.state <> OLD.state AND NEW.state IN ('running', 'ended'))
    EXECUTE FUNCTION release_storage();
