//! Runs Dockerfiles.

use std::path::Path;

use blastwall_protocol::rest::{BuildFailure, DockerfileSource};

use super::{Built, Job, internal};

pub(super) async fn build(_: &Job, _: &DockerfileSource, _: &Path) -> Result<Built, BuildFailure> {
    Err(internal(anyhow::anyhow!("not built yet")))
}
