//! `[runs]`.

use anyhow::ensure;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runs {
    /// How many run at once.
    pub concurrency: u32,
    /// For each tenant: queued and running together.
    pub max_unfinished: u32,
    /// The most that a description may ask for.
    pub max_timeout_seconds: u64,
    /// How long a run waits for quota or room for one sandbox.
    pub room_wait_seconds: u64,
    pub retention_seconds: u64,
    /// For each run.
    pub log_mib: u32,
    /// For each run.
    pub artifacts_mib: u32,
    /// For each tenant. 0 turns the cache off.
    pub cache_mib: u32,
    /// An entry that no run has used for this long is deleted.
    pub cache_idle_seconds: u64,
}

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

impl Default for Runs {
    fn default() -> Self {
        Self {
            concurrency: 4,
            max_unfinished: 100,
            max_timeout_seconds: 6 * HOUR,
            room_wait_seconds: 6 * HOUR,
            retention_seconds: 7 * DAY,
            log_mib: 64,
            artifacts_mib: 1024,
            cache_mib: 20 * 1024,
            cache_idle_seconds: 7 * DAY,
        }
    }
}

impl Runs {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        for (key, value, most) in [
            ("concurrency", self.concurrency.into(), 10_000),
            ("max_unfinished", self.max_unfinished.into(), 10_000),
            // A run finds its processes again by idempotency keys, which last a day.
            ("max_timeout_seconds", self.max_timeout_seconds, 23 * HOUR),
            ("room_wait_seconds", self.room_wait_seconds, 7 * DAY),
            ("retention_seconds", self.retention_seconds, 3650 * DAY),
            ("log_mib", self.log_mib.into(), 4096),
            ("cache_idle_seconds", self.cache_idle_seconds, 3650 * DAY),
        ] {
            ensure!((1..=most).contains(&value), "`runs.{key}` must be from 1 to {most}");
        }
        Ok(())
    }
}
