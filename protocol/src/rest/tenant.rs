use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Policy, present};

/// With an operator's key, makes a request for the tenant that it names.
pub const TENANT_HEADER: &str = "blastwall-tenant";

/// What is left out has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Sandboxes that run at one time. A paused one counts only as storage.
    pub sandboxes: Option<u64>,
    /// Of all running sandboxes together.
    pub vcpus: Option<u64>,
    /// Of all running sandboxes together.
    pub memory_mib: Option<u64>,
    /// Snapshots, paused sandboxes, templates, and what runs keep.
    pub storage_mib: Option<u64>,
    /// The longest that a sandbox runs without a pause.
    pub lifetime_seconds: Option<u64>,
    /// Of all its keys together. As many may come at once.
    pub requests_per_second: Option<u64>,
    /// Requests and streams that are open at one time. Default: 1024.
    pub open_requests: Option<u64>,
}

/// What is left out stays as it is, and `null` removes a limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateQuota {
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub vcpus: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub storage_mib: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub lifetime_seconds: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub requests_per_second: Option<Option<u64>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub open_requests: Option<Option<u64>>,
}

impl UpdateQuota {
    pub fn over(&self, quota: Quota) -> Quota {
        Quota {
            sandboxes: self.sandboxes.unwrap_or(quota.sandboxes),
            vcpus: self.vcpus.unwrap_or(quota.vcpus),
            memory_mib: self.memory_mib.unwrap_or(quota.memory_mib),
            storage_mib: self.storage_mib.unwrap_or(quota.storage_mib),
            lifetime_seconds: self.lifetime_seconds.unwrap_or(quota.lifetime_seconds),
            requests_per_second: self.requests_per_second.unwrap_or(quota.requests_per_second),
            open_requests: self.open_requests.unwrap_or(quota.open_requests),
        }
    }
}

/// What counts against a quota now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QuotaUse {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    /// Rounded up.
    pub storage_mib: u64,
    pub open_requests: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateTenant {
    pub name: String,
    #[serde(default)]
    pub quota: Quota,
    /// A ceiling, which no key or sandbox of the tenant can widen. Default: none.
    pub policy: Option<Policy>,
    /// For sandboxes that name no policy. Default: nothing may leave them.
    pub default_policy: Option<Policy>,
}

/// What is left out stays as it is, and `null` removes a policy.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateTenant {
    pub quota: UpdateQuota,
    /// Holds for the tenant's sandboxes before the answer.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub policy: Option<Option<Policy>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub default_policy: Option<Option<Policy>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    pub name: String,
    pub state: TenantState,
    pub quota: Quota,
    pub used: QuotaUse,
    pub policy: Option<Policy>,
    pub default_policy: Option<Policy>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TenantState {
    Active,
    /// Its keys are refused, and its sandboxes are paused.
    Suspended,
    /// If a deletion was cut short, another finishes it.
    Deleting,
    #[serde(other)]
    Unknown,
}
