-- Portable between SQLite and PostgreSQL. Times are Unix milliseconds.
-- A `record` or `manifest` is JSON with a version of its own. The columns beside it repeat what
-- queries need.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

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

CREATE TABLE api_keys (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    hash       TEXT NOT NULL UNIQUE,
    record     TEXT NOT NULL,
    sandbox_id TEXT
);
CREATE INDEX api_keys_by_tenant ON api_keys (tenant, id);
CREATE INDEX api_keys_by_sandbox ON api_keys (sandbox_id, id);

-- One row for each build. Of those with one name, at most one is `ready`.
CREATE TABLE templates (
    id     TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    node   TEXT NOT NULL,
    name   TEXT NOT NULL,
    state  TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX templates_by_tenant ON templates (tenant, id);
CREATE INDEX templates_by_name ON templates (tenant, name, id);
CREATE UNIQUE INDEX templates_ready ON templates (tenant, name) WHERE state = 'ready';

CREATE TABLE template_snapshots (
    tenant   TEXT NOT NULL,
    node     TEXT NOT NULL,
    template TEXT NOT NULL,
    size     TEXT NOT NULL,
    lineage  TEXT NOT NULL,
    manifest TEXT NOT NULL,
    PRIMARY KEY (tenant, node, template, size)
);

-- `journal_ended` is 1 once the sandbox's last event is stored.
CREATE TABLE sandboxes (
    id            TEXT PRIMARY KEY,
    tenant        TEXT NOT NULL,
    node          TEXT NOT NULL,
    epoch         BIGINT NOT NULL,
    state         TEXT NOT NULL,
    ended_at      BIGINT,
    journal_ended BIGINT NOT NULL,
    record        TEXT NOT NULL
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, id);
CREATE INDEX sandboxes_by_state ON sandboxes (tenant, state, id);
CREATE INDEX sandboxes_by_end ON sandboxes (ended_at);
CREATE INDEX sandboxes_with_open_journal ON sandboxes (node, ended_at) WHERE journal_ended = 0;

-- A label repeats its sandbox's state, so that a list of live ones never reads ended ones.
CREATE TABLE sandbox_labels (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    tenant     TEXT NOT NULL,
    name       TEXT NOT NULL,
    value      TEXT NOT NULL,
    state      TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);
CREATE INDEX sandbox_labels_by_value ON sandbox_labels (tenant, name, value, state, sandbox_id);
CREATE INDEX sandbox_labels_by_name ON sandbox_labels (tenant, name, state, sandbox_id);

CREATE TABLE processes (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    exited     BIGINT NOT NULL,
    record     TEXT NOT NULL
);
CREATE INDEX processes_by_sandbox ON processes (sandbox_id, id);

-- A sandbox's totals.
CREATE TABLE journals (
    sandbox_id TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    tenant     TEXT NOT NULL,
    record     TEXT NOT NULL
);

CREATE TABLE events (
    sandbox_id     TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    id             TEXT NOT NULL,
    tenant         TEXT NOT NULL,
    type           TEXT NOT NULL,
    exited_process TEXT,
    record         TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, id)
);

-- The entries of a receipt's lists, and the traffic that a suggested policy allows.
CREATE TABLE summary_lines (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    tenant     TEXT NOT NULL,
    record     TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, number)
);

-- The ids that a request was given before it made anything, so that a repeat finds the same things.
CREATE TABLE idempotency_keys (
    tenant      TEXT NOT NULL,
    name        TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    ids         TEXT NOT NULL,
    created_at  BIGINT NOT NULL,
    PRIMARY KEY (tenant, name)
);
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (created_at);
CREATE INDEX idempotency_keys_by_tenant ON idempotency_keys (tenant, created_at);

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    node       TEXT NOT NULL,
    name       TEXT,
    sandbox_id TEXT NOT NULL,
    protected  BIGINT NOT NULL,
    record     TEXT NOT NULL,
    internal   BIGINT NOT NULL,
    UNIQUE (tenant, name)
);
CREATE INDEX snapshots_by_tenant ON snapshots (tenant, id);

CREATE TABLE previews (
    hash       TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port       BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    key_id     TEXT NOT NULL
);
CREATE INDEX previews_by_sandbox ON previews (sandbox_id);
CREATE INDEX previews_by_expiry ON previews (expires_at);

CREATE TABLE secrets (
    id     TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (tenant, name)
);

CREATE TABLE policies (
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
);

-- An answer covers later questions until `lasts_until`.
CREATE TABLE approvals (
    id          TEXT PRIMARY KEY,
    tenant      TEXT NOT NULL,
    sandbox_id  TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    state       TEXT NOT NULL,
    lasts_until BIGINT NOT NULL,
    record      TEXT NOT NULL
);
CREATE INDEX approvals_by_sandbox ON approvals (sandbox_id, state, id);
CREATE INDEX approvals_by_tenant ON approvals (tenant, state, id);

CREATE TABLE runs (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    node       TEXT NOT NULL,
    revision   BIGINT NOT NULL,
    state      TEXT NOT NULL,
    expires_at BIGINT,
    record     TEXT NOT NULL
);
CREATE INDEX runs_by_tenant ON runs (tenant, id);
CREATE INDEX runs_by_expiry ON runs (expires_at);

-- What a list can be filtered by: `repository`, `commit`, `concurrency_group` and `label.NAME`.
CREATE TABLE run_facts (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    name   TEXT NOT NULL,
    value  TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
);
CREATE INDEX run_facts_by_value ON run_facts (tenant, name, value, run_id);

CREATE TABLE run_cache (
    tenant      TEXT NOT NULL,
    node        TEXT NOT NULL,
    digest      TEXT NOT NULL,
    repository  TEXT NOT NULL,
    snapshot_id TEXT NOT NULL,
    directory   TEXT NOT NULL,
    size_bytes  BIGINT NOT NULL,
    used_at     BIGINT NOT NULL,
    PRIMARY KEY (tenant, node, digest)
);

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
CREATE INDEX audit_by_tenant_and_type ON audit_entries (tenant, type, id);
CREATE INDEX audit_by_key ON audit_entries (key_id, tenant, id) WHERE key_id IS NOT NULL;
CREATE INDEX audit_by_key_and_type ON audit_entries (key_id, tenant, type, id) WHERE key_id IS NOT NULL;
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
