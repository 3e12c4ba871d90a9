//! What a policy is asked about, and what it answers.

use std::collections::BTreeMap;
use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Action, GraphqlOperation, Policy};

/// Something that a sandbox tried to reach and was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Blocked {
    /// A name or an address.
    pub host: String,
    /// `null` for a lookup.
    pub port: Option<u16>,
    pub protocol: BlockedProtocol,
    pub reason: BlockedReason,
    /// The rule that denied it.
    pub rule: Option<String>,
    /// For an HTTP request, its method and path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BlockedProtocol {
    Dns,
    Tcp,
    Tls,
    Http,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BlockedReason {
    /// No rule of the sandbox allows it.
    NotAllowed,
    /// A `deny` rule names it.
    Denied,
    /// The operator's, the tenant's or the key's policy does not allow it.
    AboveCeiling,
    /// It is, or resolves to, a non-public address that the operator has not listed.
    PrivateAddress,
    /// The TLS server name or the `Host` header differs from the name that was looked up.
    NameMismatch,
    /// The bytes sent could not be judged.
    Malformed,
    /// The sandbox has too many names, connections or queries.
    LimitReached,
    /// It was held for an approval, and got a no or no answer in time.
    NotApproved,
    /// It carried a placeholder to a place that the secret may not go to.
    MisplacedSecret,
    /// It carried the placeholder of a secret that has been revoked.
    RevokedSecret,
    /// A violation is pausing or ending the sandbox.
    Suspended,
    #[serde(other)]
    Unknown,
}

/// An HTTP request as it was judged.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct HttpRequest {
    pub host: String,
    pub port: u16,
    pub method: String,
    /// Normalised, and without the query.
    pub path: String,
    /// What its body asks for, where a rule looked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub acts: Vec<Act>,
}

/// One of the things that a request's body asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Act {
    Graphql {
        operation: GraphqlOperation,
        field: String,
    },
    GitPush {
        /// In full, such as `refs/heads/main`.
        reference: String,
        delete: bool,
    },
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Graphql { operation, field } => write!(f, "{operation} {field}"),
            Self::GitPush { reference, delete: false } => write!(f, "push {reference}"),
            Self::GitPush { reference, delete: true } => write!(f, "delete {reference}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

/// A policy under a name, which `policy_name` refers to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StoredPolicy {
    pub name: String,
    pub policy: Policy,
    /// It comes with Blastwall, and cannot be changed.
    pub built_in: bool,
    pub updated_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatePolicy {
    pub name: String,
    pub policy: Policy,
}

/// Takes one of `policy`, `policy_name` and `sandbox_id`, and at most one of `host`, `url`,
/// `command` and `argv`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CheckPolicy {
    pub policy: Option<Policy>,
    pub policy_name: Option<String>,
    pub sandbox_id: Option<String>,
    /// A name or an address, with an optional port. Default port: 443.
    pub host: Option<String>,
    pub url: Option<String>,
    /// With `url`. Default: `GET`, or `POST` with `graphql` or `git_push`.
    pub method: Option<String>,
    /// With `url`: a GraphQL document.
    pub graphql: Option<String>,
    /// With a repository's `url`: the branch or ref that is pushed.
    pub git_push: Option<String>,
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    /// With `command` or `argv`.
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PolicyCheck {
    /// `null` when nothing was asked about.
    pub decision: Option<Explanation>,
    pub warnings: Vec<PolicyWarning>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub action: Action,
    /// The rule that decided. `null` when none did.
    pub rule: Option<String>,
    /// One or two sentences.
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PolicyWarning {
    /// Where in the policy, such as `egress.allow[2]`.
    pub field: String,
    pub message: String,
}
