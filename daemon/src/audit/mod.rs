//! The audit log.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;

use crate::config::Config;
use crate::store::Store;
use crate::vault::Vault;

pub struct Audit {}

impl Audit {
    pub async fn open(
        _: &Config,
        _: Store,
        _: &Vault,
        _roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {}))
    }

    /// For what no request and no sandbox's journal tells, such as `run.ended`. Never blocks.
    pub fn note(
        &self,
        _tenant: &str,
        _kind: &'static str,
        _object: &str,
        _detail: serde_json::Value,
    ) {
    }

    /// Call it whenever a sandbox's record changes.
    pub fn meter(&self, _: &crate::store::SandboxRecord) {}

    /// For a sandbox that ran on while no daemon did.
    pub fn meter_adopted(&self, _: &crate::store::SandboxRecord) {}

    /// Takes up the settings that can change while the daemon runs.
    pub fn reload(&self, _: &Config) -> anyhow::Result<()> {
        Ok(())
    }

    pub async fn shut_down(&self) {}
}
