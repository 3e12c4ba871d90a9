//! Runs.

use std::sync::Arc;

use crate::build::Builds;
use crate::host::layout::DataDir;
use crate::sandbox::Service;

pub struct Runs {}

impl Runs {
    pub async fn open(_: Arc<Service>, _: Arc<Builds>, _: &DataDir) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {}))
    }

    /// Whether any is under way, for a drain or a private daemon to wait for.
    pub fn busy(&self) -> bool {
        false
    }

    /// Stops and removes all that the tenant has here.
    pub async fn forget_tenant(&self, _tenant: &str) -> anyhow::Result<()> {
        Ok(())
    }

    /// Called before the sandbox service shuts down.
    pub async fn shut_down(&self) {}
}
