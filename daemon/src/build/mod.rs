//! Builds templates.

mod dockerfile;
mod job;

pub use job::{Base, Built, Job, internal};

use std::sync::Arc;

use blastwall_protocol::rest::{BuildFailure, ImageConfig};
use rustls::pki_types::CertificateDer;

use crate::host::layout::DataDir;
use crate::sandbox::{Caller, Service};

pub struct Builds {}

pub struct Resolved {
    pub template: String,
    pub name: String,
    pub digest: String,
    pub config: ImageConfig,
}

impl Builds {
    pub async fn resolve(
        self: &Arc<Self>,
        _caller: &Caller,
        _template: Option<&str>,
        _image: Option<&str>,
        _progress: &(dyn Fn(&str) + Send + Sync),
    ) -> Result<Resolved, BuildFailure> {
        Err(internal(anyhow::anyhow!("not built yet")))
    }

    pub async fn open(
        _: Arc<Service>,
        _: &DataDir,
        _roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Arc<Self>> {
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
