//! A build under way, as its steps see it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use blastwall_protocol::rest::{BuildFailure, BuildFailureReason, ImageConfig};
use tokio_util::sync::CancellationToken;

use crate::id::Id;
use crate::sandbox::{Caller, Error, Service};

pub struct Job {
    pub id: Id,
    pub service: Arc<Service>,
    pub caller: Caller,
    pub dir: PathBuf,
    pub stop: CancellationToken,
    pub pull: bool,
}

pub struct Base {
    pub template: String,
    pub digest: String,
    pub config: ImageConfig,
    pub root: PathBuf,
}

pub struct Built {
    pub root: PathBuf,
    pub config: ImageConfig,
}

impl Job {
    pub fn step(&self, _text: impl Into<String>) {}

    pub fn output(&self, _bytes: &[u8]) {}

    pub fn labels(&self) -> BTreeMap<String, String> {
        [("blastwall.build".into(), self.id.to_string())].into()
    }

    pub fn max_image_bytes(&self) -> u64 {
        0
    }

    pub async fn base(&self, _reference: &str) -> Result<Base, BuildFailure> {
        Err(internal(anyhow::anyhow!("not built yet")))
    }
}

pub fn internal(error: impl Into<anyhow::Error>) -> BuildFailure {
    BuildFailure::platform(BuildFailureReason::Internal, format!("{:#}", error.into()))
}

impl From<Error> for BuildFailure {
    fn from(error: Error) -> Self {
        internal(error)
    }
}
