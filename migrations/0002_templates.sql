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
