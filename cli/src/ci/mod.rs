//! The client's side of runs: what is sent, and how what comes back is shown and saved.
//! All that comes from a run may be a stranger's, and passes through `inert` before it is printed.

pub mod artifacts;
pub mod inert;
mod log;
pub mod source;
pub mod submission;
pub mod summary;
mod transcript;

pub use log::{Follower, Log};
pub use transcript::Transcript;

use anyhow::Result;
use blastwall_protocol::rest::Run;

use crate::client::Client;
use crate::process::PLATFORM_FAILED;

/// Returns once the run has ended, or the daemon has tired of waiting for that.
pub async fn cancel(client: &Client, id: &str) -> Result<Run> {
    client.post(&format!("runs/{id}/cancel"), &serde_json::Map::new()).await
}

pub fn exit_code(run: &Run) -> u8 {
    let code = run.result.as_ref().and_then(|result| u8::try_from(result.exit_code).ok());
    code.unwrap_or(PLATFORM_FAILED)
}
