//! What the measures run against.

use std::path::PathBuf;
use std::time::Duration;

use blastwall_daemon::config::Config;

use crate::bare::Bare;
use crate::daemon::Daemon;
use crate::{Options, host};

/// The default `min`. The pool is not let grow, so that every sample finds it the same.
pub const POOL_SIZE: usize = 2;
/// The sandboxes of `pooled` that last for the whole run.
pub const RESIDENTS: usize = 2;

pub struct Rig {
    /// Restores the snapshot of `unpooled`.
    pub bare: Bare,
    pub pooled: Daemon,
    pub unpooled: Daemon,
    /// A resident that runs commands.
    pub in_use: String,
    /// A resident that times them itself.
    pub timing: String,
    /// A sandbox of `unpooled` that is snapshotted and forked.
    pub source: String,
    pub burst: usize,
    pub transfer_mib: usize,
    pub scratch: PathBuf,
    settle: Duration,
}

impl Rig {
    pub async fn start(options: &Options) -> anyhow::Result<Self> {
        let Config { spare_slots, defaults, .. } = Config::default();
        let (pooled, unpooled) = tokio::try_join!(
            Daemon::start(options, POOL_SIZE, spare_slots),
            Daemon::start(options, 0, spare_slots),
        )?;
        let scratch = options.scratch_dir.clone();
        pooled.rest(0).await?;
        Ok(Self {
            bare: Bare::new(unpooled.state_dir(), &scratch, defaults.memory_mib).await?,
            in_use: pooled.create().await?.id,
            timing: pooled.create().await?.id,
            source: unpooled.create().await?.id,
            pooled,
            unpooled,
            burst: options.burst,
            transfer_mib: options.transfer_mib,
            scratch,
            settle: Duration::from_millis(options.settle_ms.into()),
        })
    }

    /// Waits for the daemons' refills and teardowns, and tells whether the host then fell idle.
    pub async fn settle(&self) -> anyhow::Result<bool> {
        self.settle_with(RESIDENTS).await
    }

    /// As `settle`, when `pooled` has this many sandboxes.
    pub async fn settle_with(&self, sandboxes: usize) -> anyhow::Result<bool> {
        self.pooled.rest(sandboxes).await?;
        self.unpooled.rest(1).await?;
        host::falls_idle_within(self.settle).await
    }
}
