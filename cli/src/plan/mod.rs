//! From the policy flags of `run` and `create` to a sandbox.
//! Whatever can be refused without a daemon is refused before one is needed.

mod secrets;

pub use secrets::drop_temporary;

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{
    CreateSandbox, EgressDefault, EgressMode, Exec, FilesystemPolicy, Policy, Sandbox,
};
use tokio::time::timeout;

use crate::client::Client;
use crate::console;
use crate::options::FilesystemOptions;
use crate::policy_file::Source;
use secrets::Secrets;

const QUIET_WAIT: Duration = Duration::from_secs(5);
const BUILT_ON_FIRST_USE: [&str; 2] = ["node", "code-interpreter-v1"];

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
        Err(self.locate(error))
    }

    /// Points a mistake in the policy to its line in the file.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        match self.source.as_ref().and_then(Source::file) {
            Some(file) => file.locate(error),
            None => error,
        }
    }

    pub fn use_template(&mut self, template: String) {
        self.request.template = Some(template);
    }

    pub async fn discard_secrets(&self, client: &Client) {
        self.secrets.discard(client).await;
    }

    /// The policy, or else the name of a stored one. It stores the temporary secrets.
    pub async fn policy(&self, client: &Client) -> Result<(Option<Policy>, Option<String>)> {
        let adds = self.extra != Policy::default() || !self.secrets.is_empty();
        let mut policy = match &self.source {
            None if adds => Policy::default(),
            None => return Ok((None, None)),
            Some(Source::File(file)) => file.policy.clone(),
            Some(Source::Stored(name)) if adds || self.defer_filesystem => {
                client.stored_policy(name).await?.policy
            }
            Some(Source::Stored(name)) => return Ok((None, Some(name.clone()))),
        };
        add(&mut policy, self.extra.clone());
        self.secrets.attach(client, &mut policy).await?;
        Ok((Some(policy), None))
    }

    async fn try_create(&self, client: &Client) -> Result<Created> {
        let (mut request, mut filesystem) = (self.request.clone(), None);
        (request.policy, request.policy_name) = self.policy(client).await?;
        if let Some(policy) = &mut request.policy
            && self.defer_filesystem
            && policy.filesystem != FilesystemPolicy::default()
        {
            client.validate_policy(policy).await?;
            filesystem = Some(std::mem::take(&mut policy.filesystem));
        }
        let mut creating = pin!(client.create(&request));
        if let Some(name) = request.template.as_deref().filter(|it| BUILT_ON_FIRST_USE.contains(it))
        {
            if let Ok(sandbox) = timeout(QUIET_WAIT, &mut creating).await {
                return Ok(Created { sandbox: sandbox?, filesystem });
            }
            console::say(format!(
                "Waiting for the `{name}` template, which a host builds on its first use"
            ));
        }
        Ok(Created { sandbox: creating.await?, filesystem })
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
