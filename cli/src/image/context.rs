//! Packs a Dockerfile's context.

use std::path::Path;

pub struct Context {
    pub tar: std::fs::File,
    pub dockerfile: String,
}

pub fn pack(_dir: &Path, _dockerfile: Option<&Path>) -> anyhow::Result<Context> {
    anyhow::bail!("not built yet")
}
