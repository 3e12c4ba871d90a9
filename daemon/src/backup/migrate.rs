//! Moves a state directory's records to PostgreSQL, while no daemon runs.

use std::collections::BTreeMap;

use anyhow::Context;

use super::child::Child;
use crate::config::Config;
use crate::host::layout::Layout;
use crate::store::move_to_postgres;

/// Gives the number of rows in each table. Needs a process without threads.
pub fn migrate(config: &Config) -> anyhow::Result<BTreeMap<String, i64>> {
    super::require_root("read the state directory")?;
    let url =
        config.database_url()?.context("set `database_url` to where the records should go")?;
    Layout::open(&config.state_dir)?;
    let (layout, _daemon_lock, _helper_lock) = Layout::claim(&config.state_dir)?;
    let child = Child::start(&layout, |data, _| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(move_to_postgres(&data.database(), layout.installation.node(), &url))
    });
    child?.finish()
}
