//! The templates that every tenant has. Each one's id is its name.

use std::fs::File;
use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::rest::ImageConfig;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::{Template, Templates};
use crate::host::images::OnDemand;
use crate::snapshot::{Blob, Commands, TemplateInfo};
use crate::store::DEFAULT_TENANT;

pub const BASE: &str = "base";
pub const NODE: &str = "node";
pub const BUILT_IN: [&str; 2] = [BASE, NODE];

pub(super) type Preparing = Shared<BoxFuture<'static, Result<(), String>>>;

/// Leaves what most commands need in the guest's page cache, which all clones then share.
pub(super) fn warm_up(id: &str) -> Option<&'static str> {
    match id {
        BASE => {
            Some("python3 -c 'import json, re' && git --version && curl --version && sudo true")
        }
        NODE => Some("node -e '' && git --version && sudo true"),
        _ => None,
    }
}

pub fn built_in_config(name: &str) -> ImageConfig {
    // So that `npm install --global` needs no sudo, and npm asks the network nothing unbidden.
    let npm = [("NPM_CONFIG_PREFIX", "~/.local"), ("NPM_CONFIG_UPDATE_NOTIFIER", "false")];
    let env = npm.into_iter().filter(|_| name == NODE);
    ImageConfig {
        user: Some("user".into()),
        workdir: Some("/home/user".into()),
        env: env.map(|(name, value)| (name.into(), value.into())).collect(),
        ..ImageConfig::default()
    }
}

impl Templates {
    pub(super) fn built_in(&self, name: &str, root: Blob) -> Arc<Template> {
        let config = built_in_config(name);
        let info = TemplateInfo {
            name: name.into(),
            user: "user".into(),
            cwd: None,
            env: config.env.clone(),
            commands: Commands::default(),
        };
        self.template(DEFAULT_TENANT, name.into(), root, info, config)
    }

    /// All who ask share one attempt, which goes on if they leave.
    pub(super) async fn prepare_node(self: &Arc<Self>) -> anyhow::Result<()> {
        let attempt = || {
            let this = self.clone();
            let task = tokio::spawn(async move {
                let outcome = this.load_node().await;
                this.preparing_node.lock().take();
                outcome.map_err(|error| format!("{error:#}"))
            });
            task.map(|joined| joined.map_err(|error| error.to_string())?).boxed().shared()
        };
        let preparing = self.preparing_node.lock().get_or_insert_with(attempt).clone();
        preparing.await.map_err(anyhow::Error::msg)
    }

    async fn load_node(&self) -> anyhow::Result<()> {
        let (root, file) = self.machines.helper.image(OnDemand::Node).await?;
        let (template, blobs) = (self.built_in(NODE, root.clone()), self.machines.blobs.clone());
        // The helper's link was not pinned until now, and cannot cross filesystems.
        if !root.is_whole_at(&blobs.path(&root)) {
            let copy = move || {
                let draft = blobs.draft("root");
                std::io::copy(&mut File::from(file), &mut File::create(&draft.path)?)?;
                blobs.adopt(&draft.path, &root)
            };
            tokio::task::spawn_blocking(copy).await?.context("cannot copy the `node` image")?;
        }
        self.store.forget_template_snapshots(NODE, &template.lineage.digest).await?;
        self.install(template);
        Ok(())
    }
}
