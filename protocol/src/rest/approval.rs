use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{FilesystemPolicy, HttpRequest, Policy};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: String,
    pub sandbox_id: String,
    pub state: ApprovalState,
    pub subject: Subject,
    /// The `ask` rule that holds it. `null` when the policy's default does, and for a proposal.
    pub rule: Option<String>,
    /// Why it is asked for, in the words of the proposer or of the command rules.
    pub reason: Option<String>,
    /// Of a request, the start of its query and of a GraphQL body. Left out of events and receipts.
    pub excerpt: Option<String>,
    pub created_at: DateTime<Utc>,
    /// Without an answer by then, it is denied.
    pub expires_at: DateTime<Utc>,
    /// `null` unless it was approved or denied.
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Pending,
    Approved,
    Denied,
    /// No answer came in time, which counts as denied.
    Expired,
    /// What it held is gone: the client left, or the sandbox or the daemon ended.
    Withdrawn,
    #[serde(other)]
    Unknown,
}

/// What is held. A lasting answer covers later subjects that are equal to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Subject {
    Connection {
        host: String,
        port: u16,
    },
    Request(HttpRequest),
    Command {
        command: Option<String>,
        argv: Option<Vec<String>>,
        env: BTreeMap<String, String>,
        cwd: Option<String>,
        user: Option<String>,
        stdin: Option<String>,
        /// It has a terminal or an open input, so it can be sent more than `stdin` shows.
        interactive: bool,
        filesystem: Option<Box<FilesystemPolicy>>,
    },
    /// Replaces the sandbox's policy.
    Policy {
        policy: Box<Policy>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    pub at: DateTime<Utc>,
    /// A key's id, or `webhook`.
    pub by: String,
    pub lasts: Lasts,
    /// With `period`.
    pub until: Option<DateTime<Utc>>,
    pub comment: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lasts {
    #[default]
    Once,
    Period,
    /// For the rest of the sandbox's life. Its forks ask again.
    Life,
}

/// The body of `approve` and of `deny`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Decide {
    /// Default: `period` with `period_seconds`, and `once` without.
    pub lasts: Option<Lasts>,
    pub period_seconds: Option<u64>,
    /// Of a denial, the sandbox is told this.
    pub comment: Option<String>,
}

/// Asks, ahead of the work, for a sandbox's policy to be replaced.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProposePolicy {
    pub policy: Policy,
    pub reason: Option<String>,
    /// How long it waits for an answer. Default: one day.
    pub expires_in_seconds: Option<u64>,
}
