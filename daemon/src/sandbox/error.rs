//! Why a request failed. Each front end maps these once.

use blastwall_protocol::guest::Failure;
use blastwall_protocol::rest::{ApprovalState, Ended, Scope, ViolationKind};

use crate::bucket::Unavailable;
use crate::cluster::Unreachable;
use crate::egress::PolicyError;
use crate::id::Id;
use crate::metrics::label;
use crate::pool::NoRoom;
use crate::snapshot::Damaged;
use crate::store;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Names the field.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("this key lacks the scope `{}`", label(.0))]
    ScopeMissing(Scope),
    #[error("this key was not granted the secret for `{0}`")]
    SecretNotGranted(String),
    #[error("key `{0}` does not exist")]
    KeyNotFound(String),
    #[error("the API key has been revoked")]
    KeyRevoked,
    #[error("the API key has expired")]
    KeyExpired,
    #[error("this key is limited to one sandbox, and this request is not about it")]
    KeyLimited,
    /// Says in what the other key would be wider.
    #[error("{0}")]
    Wider(String),
    /// Says whose ceiling the request would get around.
    #[error("{0}")]
    OutsideCeiling(String),
    #[error("the sandbox belongs to the run or build {0}, which alone may use or change it")]
    BelongsToWork(Id),
    #[error("tenant `{0}` does not exist")]
    TenantNotFound(String),
    #[error("a tenant named `{0}` exists")]
    TenantExists(String),
    #[error("the tenant is suspended")]
    TenantSuspended,
    #[error("the tenant is being deleted")]
    TenantDeleting,
    #[error("the tenant has running or paused sandboxes ({0})")]
    TenantInUse(usize),
    #[error("the tenant `default` is the operator's own, and cannot be suspended or deleted")]
    DefaultTenant,
    /// Names the quota.
    #[error("{0}")]
    Quota(String),
    /// Names the quota, which would do if the tenant's other sandboxes ended.
    #[error("{0}")]
    QuotaInUse(String),
    #[error("the tenant's quota of `requests_per_second` is {0}")]
    RateLimited(u64),
    #[error("secret `{0}` does not exist")]
    SecretNotFound(String),
    #[error("a secret named `{0}` exists")]
    SecretExists(String),
    #[error("policy `{0}` does not exist")]
    PolicyNotFound(String),
    #[error("a policy named `{0}` exists")]
    PolicyExists(String),
    #[error("policy `{0}` is built in")]
    PolicyBuiltIn(String),
    #[error("approval `{0}` does not exist")]
    ApprovalNotFound(String),
    #[error("the approval can no longer be answered ({})", label(.0))]
    ApprovalClosed(ApprovalState),
    #[error("the proposal is past a limit: {0}")]
    ProposalRefused(String),
    #[error("the policy denies this command. {0}")]
    CommandDenied(String),
    #[error("the command needs an approval, and did not get it: {0}")]
    CommandNotApproved(String),
    #[error("template `{name}` does not exist")]
    TemplateNotFound { name: String, known: String },
    /// The template's own doing: it does not boot, or a command of its own fails.
    #[error("{0}")]
    TemplateFailed(String),
    #[error("upload `{0}` does not exist, or has expired")]
    UploadNotFound(String),
    /// Names the limit.
    #[error("{0}")]
    TooLarge(String),
    /// Names the limit, which waiting may cure.
    #[error("{0}")]
    TooMany(String),
    #[error("the daemon is draining, and starts nothing new")]
    Draining,
    #[error("sandbox `{0}` does not exist")]
    SandboxNotFound(String),
    #[error("process `{0}` does not exist in this sandbox")]
    ProcessNotFound(String),
    #[error("the sandbox has ended ({})", label(.0.reason))]
    Ended(Ended),
    #[error("snapshot `{0}` does not exist")]
    SnapshotNotFound(String),
    #[error("a snapshot named `{0}` exists")]
    SnapshotNameTaken(String),
    #[error("the snapshot is protected")]
    SnapshotProtected,
    #[error("this preview does not exist, or has expired")]
    PreviewNotFound,
    #[error("the sandbox is paused")]
    Paused,
    #[error("the sandbox was paused for a violation ({})", label(.0))]
    Detained(ViolationKind),
    #[error("the process has exited")]
    ProcessExited,
    #[error("the process has exited, or its standard input is closed")]
    StdinClosed,
    #[error("the sandbox already runs {} processes", crate::limits::RUNNING_PROCESSES)]
    TooManyProcesses,
    #[error("the sandbox has too many requests and streams open")]
    TooManyStreams,
    #[error("this Idempotency-Key was first sent with a different request")]
    IdempotencyConflict,
    #[error(transparent)]
    HostFull(NoRoom),
    #[error("the host's disk is full: {0:#}")]
    HostDiskFull(anyhow::Error),
    #[error("the daemon is shutting down")]
    ShuttingDown,
    #[error("this node cannot reach its database")]
    NoDatabase,
    #[error("this node cannot reach its object storage")]
    NoStorage,
    #[error("the node that has this does not answer")]
    NoNode,
    #[error("this has just moved to another node")]
    Moved,
    #[error("the snapshot is damaged: {0}")]
    Damaged(Damaged),
    /// The guest refused, and says why.
    #[error("{}", .0.message.chars().take(1000).collect::<String>())]
    Guest(Failure),
    #[error("the sandbox was paused, rolled back or ended before the request finished")]
    Interrupted,
    #[error("the guest's agent gave an answer that does not fit the request")]
    GuestMisbehaved,
    #[error("the request's body was cut short")]
    BodyCut,
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        // The VMM, SQLite and the helper pass a full disk on as text.
        let text = format!("{error:#}");
        let full = ["No space left on device", "quota exceeded", "disk is full"];
        if full.iter().any(|words| text.contains(words)) && !error.is::<Failure>() {
            return Self::HostDiskFull(error);
        }
        // Their causes name the operator's hosts, so those go to the log alone.
        let outage = match &error {
            error if store::is_outage(error) => Self::NoDatabase,
            error if error.is::<Unavailable>() => Self::NoStorage,
            error if error.is::<Unreachable>() => Self::NoNode,
            error if store::is_about_a_nul(error) => {
                return Self::Invalid("text cannot hold a NUL character".into());
            }
            _ => return error.downcast().map_or_else(Self::Internal, Self::Damaged),
        };
        tracing::warn!("{text}");
        outage
    }
}

impl From<NoRoom> for Error {
    fn from(error: NoRoom) -> Self {
        match error {
            NoRoom::Ever { .. } => Self::Invalid(error.to_string()),
            NoRoom::DiskReserve(_) => Self::HostDiskFull(error.into()),
            NoRoom::QueueFull | NoRoom::TimedOut(..) => Self::HostFull(error),
        }
    }
}

impl Error {
    /// Whether it passes once the database or the bucket is back.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::NoDatabase | Self::NoStorage)
    }

    /// For an error on a channel to the agent.
    pub(super) fn on_channel(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::InvalidData => Self::GuestMisbehaved,
            std::io::ErrorKind::QuotaExceeded => Self::TooManyStreams,
            _ => Self::Interrupted,
        }
    }
}
