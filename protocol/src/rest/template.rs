use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Cause, Policy};

/// Takes one of `image`, `archive`, `dockerfile` and `template`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateTemplate {
    /// A template of this name is replaced once the build succeeds. Without one, an image gets a
    /// name made from the request, and is reused for as long as it exists.
    pub name: Option<String>,
    /// A reference such as `registry.example.com/team/app:1.2`.
    pub image: Option<String>,
    pub archive: Option<ArchiveSource>,
    pub dockerfile: Option<DockerfileSource>,
    /// Another template, to add commands to.
    pub template: Option<String>,
    /// For this build only. They are neither stored nor logged.
    pub credentials: Vec<RegistryLogin>,
    /// Ask the registry again, even for an image that is here already.
    pub pull: bool,
    /// Started before the snapshot is taken, so that every sandbox finds it running.
    pub start: Option<CommandLine>,
    /// Tells when `start` has come up.
    pub ready: Option<ReadyCheck>,
    /// Run in every clone before it is handed out.
    pub after_clone: Option<CommandLine>,
}

/// What `docker save` writes, or an OCI layout as a tar file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ArchiveSource {
    pub upload_id: Option<String>,
    /// The archive's hash. Without `upload_id`, it finds the unnamed template that was made from
    /// that archive, or the answer is `upload_not_found`.
    pub sha256: Option<String>,
    /// Which image, if it holds several.
    pub tag: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DockerfileSource {
    /// The context, as a tar file.
    pub upload_id: String,
    /// The Dockerfile's path in the context. Default: `Dockerfile`.
    pub path: Option<String>,
    /// The Dockerfile itself, in place of `path`.
    pub text: Option<String>,
    pub args: BTreeMap<String, String>,
    /// The stage to end with. Default: the last.
    pub target: Option<String>,
    /// Run every step, even those that are cached.
    pub no_cache: bool,
    /// For `RUN`. Default: nothing may leave.
    pub policy: Option<Policy>,
    /// A stored policy, in place of `policy`.
    pub policy_name: Option<String>,
    /// Of the sandboxes that run the steps.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryLogin {
    /// The host, with its port if it has one. Default: that of `image`.
    #[serde(default)]
    pub registry: Option<String>,
    pub username: String,
    #[schema(write_only)]
    pub password: String,
}

impl std::fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("RegistryLogin").field("registry", &self.registry).finish_non_exhaustive()
    }
}

/// A shell line, or a program and its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a shell line, or a list of a program and its arguments")]
pub enum CommandLine {
    Shell(String),
    Argv(Vec<String>),
}

/// Takes `command` or `port`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReadyCheck {
    /// Repeated until it exits with 0.
    pub command: Option<CommandLine>,
    /// Tried until it accepts a connection.
    pub port: Option<u16>,
    /// Default: 120.
    pub timeout_seconds: Option<u64>,
}

/// What an image says about running commands in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ImageConfig {
    /// `null` means root.
    pub user: Option<String>,
    /// `null` means `/`.
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What a Dockerfile's `SHELL` set, if anything did.
    pub shell: Vec<String>,
    /// Its `ONBUILD` instructions, which are never run.
    pub on_build: Vec<String>,
}

/// A template, or the attempt to build one.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    /// Each build has its own. A built-in template's is its name.
    pub id: String,
    pub name: String,
    pub state: TemplateState,
    pub source: TemplateSource,
    /// The image's reference, the archive's hash, or the other template's name.
    pub reference: Option<String>,
    /// Of the manifest that the image's reference led to.
    pub image_digest: Option<String>,
    /// Changes whenever its files, settings or commands do.
    pub digest: Option<String>,
    pub config: ImageConfig,
    pub start: Option<CommandLine>,
    pub ready: Option<ReadyCheck>,
    pub after_clone: Option<CommandLine>,
    /// Of its root filesystem.
    pub size_bytes: Option<u64>,
    /// `null` for a built-in one.
    pub created_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub failure: Option<BuildFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TemplateState {
    Queued,
    Building,
    Ready,
    Failed,
    /// A later build has taken its name.
    Replaced,
    #[serde(other)]
    Unknown,
}

impl TemplateState {
    pub fn is_pending(self) -> bool {
        matches!(self, Self::Queued | Self::Building)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TemplateSource {
    BuiltIn,
    Image,
    Archive,
    Dockerfile,
    Template,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct BuildFailure {
    pub reason: BuildFailureReason,
    pub cause: Cause,
    /// May quote the image, the registry or the guest.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuildFailureReason {
    ImageNotFound,
    /// The registry wants credentials, or other ones.
    Unauthorized,
    /// The registry is at an address that the operator has not allowed.
    AddressRefused,
    RegistryUnavailable,
    DigestMismatch,
    InvalidImage,
    TooLarge,
    InvalidDockerfile,
    StepFailed,
    /// The image does not boot, or `start`, `ready` or `after_clone` failed.
    StartFailed,
    /// A quota, a scope or a policy stands in the way.
    Refused,
    Timeout,
    Cancelled,
    /// The daemon stopped.
    Interrupted,
    Internal,
    #[serde(other)]
    Unknown,
}

impl BuildFailure {
    /// The request, its image or its Dockerfile is at fault.
    pub fn user(reason: BuildFailureReason, detail: impl Into<String>) -> Self {
        Self { reason, cause: Cause::User, detail: detail.into() }
    }

    /// Code that ran in a guest is at fault.
    pub fn workload(reason: BuildFailureReason, detail: impl Into<String>) -> Self {
        Self { reason, cause: Cause::Workload, detail: detail.into() }
    }

    pub fn platform(reason: BuildFailureReason, detail: impl Into<String>) -> Self {
        Self { reason, cause: Cause::Platform, detail: detail.into() }
    }
}

/// One line of a build's log. Its text is untrusted.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum BuildEvent {
    /// What the build turns to.
    Step { at: DateTime<Utc>, text: String },
    /// What a command printed.
    Output { text: String },
    /// How far the latest step has come.
    Progress { done_bytes: u64, total_bytes: u64 },
    /// The last line.
    End { template: Box<Template> },
    #[serde(other)]
    Unknown,
}
