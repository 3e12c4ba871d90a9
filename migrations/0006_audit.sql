-- Ids sort by time, so each index also serves a range of times.
CREATE TABLE audit_entries (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    type       TEXT NOT NULL,
    key_id     TEXT,
    sandbox_id TEXT,
    object_id  TEXT,
    record     TEXT NOT NULL
);
CREATE INDEX audit_by_tenant ON audit_entries (tenant, id);
CREATE INDEX audit_by_type ON audit_entries (type, id);
CREATE INDEX audit_by_type_and_tenant ON audit_entries (type, tenant, id);
CREATE INDEX audit_by_key ON audit_entries (key_id, tenant, id) WHERE key_id IS NOT NULL;
CREATE INDEX audit_by_sandbox ON audit_entries (sandbox_id, tenant, id) WHERE sandbox_id IS NOT NULL;
CREATE INDEX audit_by_object ON audit_entries (object_id, tenant, id) WHERE object_id IS NOT NULL;

-- A chain holds its tenant's entries from the id `chain` up to that tenant's next chain.
CREATE TABLE audit_chains (
    tenant TEXT NOT NULL,
    chain  TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (tenant, chain)
);

-- `hour` counts from the Unix epoch.
CREATE TABLE usage_hours (
    tenant            TEXT NOT NULL,
    chain             TEXT NOT NULL,
    hour              BIGINT NOT NULL,
    vcpu_ms           BIGINT NOT NULL,
    memory_mib_ms     BIGINT NOT NULL,
    storage_mib_ms    BIGINT NOT NULL,
    sent_bytes        BIGINT NOT NULL,
    received_bytes    BIGINT NOT NULL,
    sandboxes_started BIGINT NOT NULL,
    PRIMARY KEY (tenant, hour, chain)
);
CREATE INDEX usage_by_hour ON usage_hours (hour);
