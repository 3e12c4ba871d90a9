//! `checkpoint`, `rollback` and `expose_port`, which act on the sandbox as a whole.

use std::num::NonZeroU16;

use blastwall_protocol::rest::{self, CreatePreview, Preview, Sandbox};
use serde::Deserialize;

use super::Context;
use crate::rest::{Failure, Result};
use crate::{checkpoints, turn};

const NAME_BYTES: usize = 63;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    name: Name,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    name: Option<Name>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expose {
    port: NonZeroU16,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        match is_plain && (1..=NAME_BYTES).contains(&name.len()) {
            true => Ok(Self(name)),
            false => Err(format!("it must be 1 to {NAME_BYTES} letters, digits, `.`, `_` or `-`")),
        }
    }
}

impl Checkpoint {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let _turn = turn::take(context.route("snapshots")).await;
        let Name(name) = self.name;
        let kept = checkpoints::save(context.rest, &context.sandbox.id, &name).await?;
        Ok(format!("Saved `{name}`. Checkpoints, newest first: {}", kept.join(", ")))
    }
}

impl Rollback {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let _turn = turn::take(context.route("snapshots")).await;
        let saved = checkpoints::list(context.rest, &context.sandbox.id).await?;
        let wanted = self.name.map(|Name(name)| name);
        let found = saved.iter().find(|it| wanted.as_ref().is_none_or(|name| *name == it.name));
        let Some(checkpoint) = found else {
            let names: Vec<_> = saved.iter().map(|it| it.name.as_str()).collect();
            return Err(Failure::new(match wanted.filter(|_| !names.is_empty()) {
                Some(name) => {
                    format!("no checkpoint is named `{name}`; these are: {}", names.join(", "))
                }
                None => "this sandbox has no checkpoints".into(),
            }));
        };
        let request = rest::Rollback { snapshot_id: checkpoint.snapshot_id.clone() };
        let sandbox: Sandbox = context.rest.post(&context.route("rollback"), &request).await?;
        let kept = if sandbox.boot_reason.is_some() {
            "files, but not processes,"
        } else {
            "files and processes"
        };
        Ok(format!("The sandbox's {kept} are back as they were at `{}`.", checkpoint.name))
    }
}

impl Expose {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let request = CreatePreview { port: self.port.get(), expires_in_seconds: None };
        let Preview { url, port, expires_at } =
            context.rest.post(&context.route("previews"), &request).await?;
        Ok(format!("Port {port} is at {url} until {}.", expires_at.format("%F %R UTC")))
    }
}
