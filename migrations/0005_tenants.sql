CREATE TABLE tenants (
    name       TEXT PRIMARY KEY,
    created_at BIGINT NOT NULL,
    record     TEXT NOT NULL
);

-- What counts against a storage quota, beside snapshots and paused sandboxes.
CREATE TABLE stored_objects (
    id     TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    bytes  BIGINT NOT NULL
);

ALTER TABLE api_keys ADD COLUMN sandbox_id TEXT;
CREATE INDEX api_keys_by_tenant ON api_keys (tenant, id);
CREATE INDEX api_keys_by_sandbox ON api_keys (sandbox_id, id);

ALTER TABLE previews ADD COLUMN key_id TEXT NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD COLUMN internal BIGINT NOT NULL DEFAULT 0;
CREATE INDEX idempotency_keys_by_tenant ON idempotency_keys (tenant, created_at);

-- A label repeats its sandbox's state, so that a list of live ones never reads ended ones.
ALTER TABLE sandbox_labels ADD COLUMN state TEXT NOT NULL DEFAULT '';
DROP INDEX sandbox_labels_by_value;
CREATE INDEX sandbox_labels_by_value ON sandbox_labels (tenant, name, value, state, sandbox_id);
CREATE INDEX sandbox_labels_by_name ON sandbox_labels (tenant, name, state, sandbox_id);
