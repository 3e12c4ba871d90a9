use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub egress: EgressPolicy,
}

/// `deny` beats `allow`, and what neither names is denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EgressPolicy {
    /// Names, `*.` wildcards, addresses, ranges and `@sets`. Without a port: 80 and 443.
    pub allow: Vec<String>,
    /// As `allow`. Without a port: every port.
    pub deny: Vec<String>,
}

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
    #[serde(other)]
    Unknown,
}
