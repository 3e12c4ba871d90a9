use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartDrain {
    /// Also pause the running sandboxes, except those of runs and builds.
    pub pause: bool,
}

/// Whether the daemon refuses new work, and what it still does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    pub draining: bool,
    /// Nothing runs, or is about to.
    pub idle: bool,
    /// How many each tenant has.
    pub running_sandboxes: BTreeMap<String, u64>,
    pub paused_sandboxes: u64,
    pub runs_busy: bool,
    pub builds_busy: bool,
    /// The sandboxes that this request failed to pause, each with the reason.
    pub not_paused: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reloaded {
    /// The keys that changed since the last reload, and are now in effect.
    pub applied: Vec<String>,
    /// The keys that changed since the start, and take effect at the next.
    pub needs_restart: Vec<String>,
    /// Whether the TLS certificates were read again.
    pub certificates: bool,
}
