//! What the measures run against.

use std::time::Duration;

use blastwall_daemon::config::Config;

use crate::bare::Bare;
use crate::daemon::Daemon;
use crate::{Options, host};

pub struct Rig {
    /// Restores the snapshot of `unpooled`.
    pub bare: Bare,
    /// Has the default settings.
    pub pooled: Daemon,
    /// The same, with a pool that is always empty and room for a fork on any host.
    pub unpooled: Daemon,
    /// A sandbox of `pooled` that lasts for the whole run.
    pub in_use: String,
    /// A sandbox of `unpooled` that is snapshotted and forked.
    pub source: String,
    pub transfer_mib: usize,
    settle: Duration,
}

impl Rig {
    pub async fn start(options: &Options) -> anyhow::Result<Self> {
        let (pooled, unpooled) = tokio::try_join!(
            Daemon::start(options, ""),
            Daemon::start(
                options,
                "[pool.base]\nmin = 0\nmax = 0\n[capacity]\nmemory_mib = 65536\n"
            ),
        )?;
        let bare = Bare::new(unpooled.state_dir(), &options.scratch_dir).await?;
        pooled.rest(Self::pool_size(), 0).await?;
        let in_use = pooled.create().await?.id;
        let source = unpooled.create().await?.id;
        let settle = Duration::from_millis(options.settle_ms.into());
        Ok(Self {
            bare,
            pooled,
            unpooled,
            in_use,
            source,
            transfer_mib: options.transfer_mib,
            settle,
        })
    }

    /// Waits for the daemons' refills and teardowns, and tells whether the host then fell idle.
    pub async fn settle(&self) -> anyhow::Result<bool> {
        self.pooled.rest(Self::pool_size(), 1).await?;
        self.unpooled.rest(0, 1).await?;
        host::falls_idle_within(self.settle).await
    }

    fn pool_size() -> usize {
        Config::default().pool.values().map(|pool| pool.bounds().0).sum()
    }
}
