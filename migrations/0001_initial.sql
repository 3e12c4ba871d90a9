-- Portable between SQLite and PostgreSQL. Times are Unix milliseconds.
-- A `record` or `manifest` is JSON with a version of its own. The columns beside it repeat what
-- queries need.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE api_keys (
    id     TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    hash   TEXT NOT NULL UNIQUE,
    record TEXT NOT NULL
);

CREATE TABLE template_snapshots (
    tenant   TEXT NOT NULL,
    node     TEXT NOT NULL,
    template TEXT NOT NULL,
    size     TEXT NOT NULL,
    lineage  TEXT NOT NULL,
    manifest TEXT NOT NULL,
    PRIMARY KEY (tenant, node, template, size)
);

CREATE TABLE sandboxes (
    id       TEXT PRIMARY KEY,
    tenant   TEXT NOT NULL,
    node     TEXT NOT NULL,
    epoch    BIGINT NOT NULL,
    state    TEXT NOT NULL,
    ended_at BIGINT,
    record   TEXT NOT NULL
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, id);
CREATE INDEX sandboxes_by_state ON sandboxes (tenant, state, id);
CREATE INDEX sandboxes_by_end ON sandboxes (ended_at);

CREATE TABLE sandbox_labels (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    tenant     TEXT NOT NULL,
    name       TEXT NOT NULL,
    value      TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);
CREATE INDEX sandbox_labels_by_value ON sandbox_labels (tenant, name, value, sandbox_id);

CREATE TABLE processes (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    exited     BIGINT NOT NULL,
    record     TEXT NOT NULL
);
CREATE INDEX processes_by_sandbox ON processes (sandbox_id, id);

-- A sandbox's totals. `ended` is 1 once its last event is stored.
CREATE TABLE journals (
    sandbox_id TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    tenant     TEXT NOT NULL,
    ended      BIGINT NOT NULL,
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

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    node       TEXT NOT NULL,
    name       TEXT,
    sandbox_id TEXT NOT NULL,
    protected  BIGINT NOT NULL,
    record     TEXT NOT NULL,
    UNIQUE (tenant, name)
);
CREATE INDEX snapshots_by_tenant ON snapshots (tenant, id);

CREATE TABLE previews (
    hash       TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port       BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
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
