//! Turns images into templates.

pub mod context;

use blastwall_protocol::rest::Template;

use crate::client::Client;

pub async fn ensure(_client: &Client, _reference: &str) -> anyhow::Result<Template> {
    anyhow::bail!("not built yet")
}

pub fn is_local(reference: &str) -> bool {
    ["oci:", "docker-archive:"].iter().any(|scheme| reference.trim().starts_with(scheme))
}
