//! From the policy flags of `run` and `create` to a sandbox.
//! Whatever can be refused without a daemon is refused before one is needed.

mod secrets;

pub use secrets::drop_temporary;

use std::path::PathBuf;

use anyhow::Result;
use blastwall_protocol::rest::{
    CreateSandbox, EgressDefault, EgressMode, Exec, FilesystemPolicy, Policy, Sandbox,
};

use crate::client::Client;
use crate::options::FilesystemOptions;
use crate::policy_file::Source;
use secrets::Secrets;

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// Let the sandbox reach a name, *.wildcard, HOST:PORT, address range or @set (repeatable)
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Refuse a destination even where a rule allows it (repeatable)
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// Hold what no rule names for an approval, in place of refusing it
    #[arg(long)]
    ask: bool,
    /// Send your variable NAME to HOST without the sandbox seeing it, and allow HOST; or attach a
    /// stored secret, and allow its hosts (repeatable)
    #[arg(long, value_name = "NAME@HOST|NAME=STORED")]
    secret: Vec<String>,
    /// A policy file in TOML or JSON, or a stored policy's name; the other flags add to it
    #[arg(long, value_name = "FILE|NAME")]
    policy: Option<PathBuf>,
    /// A stored policy, even if a file has that name
    #[arg(long, value_name = "NAME", conflicts_with = "policy")]
    policy_name: Option<String>,
    #[command(flatten)]
    filesystem: FilesystemOptions,
}

pub struct Plan {
    request: CreateSandbox,
    source: Option<Source>,
    /// What the flags add.
    extra: Policy,
    secrets: Secrets,
    /// Leave the filesystem rules to the caller: on the sandbox they would refuse an upload.
    pub defer_filesystem: bool,
}

pub struct Created {
    pub sandbox: Sandbox,
    /// The rules that `defer_filesystem` kept off the sandbox.
    pub filesystem: Option<FilesystemPolicy>,
}

impl PolicyOptions {
    pub fn plan(self, request: CreateSandbox) -> Result<Plan> {
        let source = match self.policy_name {
            Some(name) => Some(Source::Stored(name.trim().to_owned())),
            None => self.policy.as_deref().map(Source::of).transpose()?,
        };
        let mut extra = Policy::default();
        extra.egress.allow.extend(self.allow.into_iter().map(Into::into));
        extra.egress.deny.extend(self.deny.into_iter().map(Into::into));
        if self.ask {
            extra.egress.default = EgressDefault::Ask;
        }
        extra.filesystem = self.filesystem.rules().unwrap_or_default();
        let secrets = Secrets::of(&self.secret, &std::env::vars_os().collect())?;
        secrets.keep_out_of(&request.env, [])?;
        Ok(Plan { request, source, extra, secrets, defer_filesystem: false })
    }
}

impl Plan {
    pub fn observe(&mut self) {
        self.extra.egress.mode = EgressMode::Observe;
    }

    /// Refuses a command that would carry a secret's value into the sandbox.
    pub fn check(&self, exec: &Exec) -> Result<()> {
        self.secrets.keep_out_of(&exec.env, exec.command.iter().chain(exec.argv.iter().flatten()))
    }

    /// After a failure, no temporary secret is left.
    pub async fn create(&self, client: &Client) -> Result<Created> {
        let error = match self.try_create(client).await {
            Ok(created) => return Ok(created),
            Err(error) => error,
        };
        self.discard_secrets(client).await;
        Err(match self.source.as_ref().and_then(Source::file) {
            Some(file) => file.locate(error),
            None => error,
        })
    }

    pub async fn discard_secrets(&self, client: &Client) {
        self.secrets.discard(client).await;
    }

    async fn try_create(&self, client: &Client) -> Result<Created> {
        let mut request = self.request.clone();
        let adds = self.extra != Policy::default() || !self.secrets.is_empty();
        request.policy = match &self.source {
            None => adds.then(Policy::default),
            Some(Source::File(file)) => Some(file.policy.clone()),
            Some(Source::Stored(name)) if adds || self.defer_filesystem => {
                Some(client.stored_policy(name).await?.policy)
            }
            Some(Source::Stored(name)) => {
                request.policy_name = Some(name.clone());
                None
            }
        };
        let mut filesystem = None;
        if let Some(policy) = &mut request.policy {
            add(policy, self.extra.clone());
            self.secrets.attach(client, policy).await?;
            if self.defer_filesystem && policy.filesystem != FilesystemPolicy::default() {
                client.validate_policy(policy).await?;
                filesystem = Some(std::mem::take(&mut policy.filesystem));
            }
        }
        Ok(Created { sandbox: client.create(&request).await?, filesystem })
    }
}

/// Additions come last, so that the daemon's field names still count the file's own rules.
fn add(policy: &mut Policy, Policy { egress, filesystem, .. }: Policy) {
    policy.egress.allow.extend(egress.allow);
    policy.egress.deny.extend(egress.deny);
    if egress.default == EgressDefault::Ask {
        policy.egress.default = egress.default;
    }
    if egress.mode == EgressMode::Observe {
        policy.egress.mode = egress.mode;
    }
    if let Some(writable) = filesystem.writable {
        policy.filesystem.writable.get_or_insert_default().extend(writable);
    }
    policy.filesystem.hidden.extend(filesystem.hidden);
}
