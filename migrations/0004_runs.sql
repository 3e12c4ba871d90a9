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
