//! The templates that every tenant has. Each one's id is its name.

use std::fs::File;
use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::rest::{CommandLine, ImageConfig, ReadyCheck};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::{Template, Templates};
use crate::config::Config;
use crate::host::images::OnDemand;
use crate::snapshot::{Blob, Commands, TemplateInfo};
use crate::store::DEFAULT_TENANT;

pub const BASE: &str = "base";
pub const INTERPRETER_PORT: u16 = 49999;
const INTERPRETER_START: &str = "/usr/libexec/blastwall-interpreter";

pub struct BuiltIn {
    pub name: &'static str,
    /// `None` for the one whose image is built before the daemon starts.
    on_demand: Option<OnDemand>,
    /// Leaves what most commands need in the guest's page cache, which all clones then share.
    pub(super) warm_up: &'static str,
    env: &'static [(&'static str, &'static str)],
    pub commands: fn() -> Commands,
    /// What it gets where the operator's default is less.
    least_memory_mib: u32,
}

pub(super) const FIRST: BuiltIn = BuiltIn {
    name: BASE,
    on_demand: None,
    warm_up: "python3 -c 'import json, re' && git --version && curl --version && sudo true",
    env: &[],
    commands: Commands::default,
    least_memory_mib: 0,
};

pub static BUILT_IN: [BuiltIn; 3] = [
    FIRST,
    BuiltIn {
        name: "node",
        on_demand: Some(OnDemand::Node),
        warm_up: "node -e '' && git --version && sudo true",
        // So that `npm install --global` needs no sudo, and npm asks the network nothing unbidden.
        env: &[("NPM_CONFIG_PREFIX", "~/.local"), ("NPM_CONFIG_UPDATE_NOTIFIER", "false")],
        ..FIRST
    },
    BuiltIn {
        name: "code-interpreter-v1",
        on_demand: Some(OnDemand::Interpreter),
        commands: interpreter_commands,
        least_memory_mib: 512,
        ..FIRST
    },
];

pub(super) type Preparing = Shared<BoxFuture<'static, Result<(), String>>>;

fn interpreter_commands() -> Commands {
    let line = |verb: &str| Some(CommandLine::Argv(vec![INTERPRETER_START.into(), verb.into()]));
    let (port, timeout_seconds) = (Some(INTERPRETER_PORT), Some(600));
    let ready = Some(ReadyCheck { command: None, port, timeout_seconds });
    Commands { start: line("serve"), ready, after_clone: line("reseed") }
}

/// Also true of a template that inherits the command, or repeats it.
pub fn starts_interpreter(template: &TemplateInfo) -> bool {
    match &template.commands.start {
        Some(CommandLine::Shell(line)) => line.contains(INTERPRETER_START),
        Some(CommandLine::Argv(argv)) => argv.iter().any(|word| word == INTERPRETER_START),
        None => false,
    }
}

impl BuiltIn {
    pub fn named(name: &str) -> Option<&'static Self> {
        BUILT_IN.iter().find(|built_in| built_in.name == name)
    }

    /// For a request that names no size. `None` leaves it to the operator's default.
    pub fn memory_mib(name: &str, config: &Config) -> Option<u32> {
        Some(Self::named(name)?.least_memory_mib.max(config.defaults.memory_mib))
    }

    pub fn config(&self) -> ImageConfig {
        ImageConfig {
            user: Some("user".into()),
            workdir: Some("/home/user".into()),
            env: self.env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            ..ImageConfig::default()
        }
    }
}

impl Templates {
    pub(super) fn built_in(&self, built_in: &BuiltIn, root: Blob) -> Arc<Template> {
        let config = built_in.config();
        let info = TemplateInfo {
            name: built_in.name.into(),
            user: "user".into(),
            cwd: None,
            env: config.env.clone(),
            commands: (built_in.commands)(),
        };
        self.template(DEFAULT_TENANT, built_in.name.into(), root, info, config)
    }

    /// Whether this is a built-in template that nobody has used since the daemon started.
    pub fn is_unprepared(&self, name: &str) -> bool {
        BuiltIn::named(name).is_some() && self.get(DEFAULT_TENANT, name).is_none()
    }

    /// All who ask share one attempt, which goes on if they leave.
    pub(super) async fn prepare(self: &Arc<Self>, wanted: &'static BuiltIn) -> anyhow::Result<()> {
        let attempt = || {
            let this = self.clone();
            let task = tokio::spawn(async move {
                let outcome = this.load(wanted).await;
                this.preparing.lock().remove(wanted.name);
                outcome.map_err(|error| format!("{error:#}"))
            });
            task.map(|joined| joined.map_err(|error| error.to_string())?).boxed().shared()
        };
        let preparing = self.preparing.lock().entry(wanted.name).or_insert_with(attempt).clone();
        preparing.await.map_err(anyhow::Error::msg)
    }

    async fn load(&self, built_in: &BuiltIn) -> anyhow::Result<()> {
        let (name, Some(image)) = (built_in.name, built_in.on_demand) else { return Ok(()) };
        let (root, file) = self.machines.helper.image(image).await?;
        let template = self.built_in(built_in, root.clone());
        let blobs = self.machines.blobs.clone();
        // The helper's link was not pinned until now, and cannot cross filesystems.
        if !root.is_whole_at(&blobs.path(&root)) {
            let copy = move || {
                let draft = blobs.draft("root");
                std::io::copy(&mut File::from(file), &mut File::create(&draft.path)?)?;
                blobs.adopt(&draft.path, &root)
            };
            let copied = tokio::task::spawn_blocking(copy).await?;
            copied.with_context(|| format!("cannot copy the `{name}` image"))?;
        }
        self.store.forget_template_snapshots(name, &template.lineage.digest).await?;
        self.install(template);
        Ok(())
    }
}
