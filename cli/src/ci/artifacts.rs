//! Saves a run's artifacts: as plain files that cannot be run, below one directory, through no link.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{Page, RunArtifact};
use futures::TryStreamExt;
use reqwest::Method;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::client::{ApiError, Client, encode};
use crate::console::note;
use crate::{transfer, worktree};

pub async fn list(client: &Client, run: &str) -> Result<Vec<RunArtifact>> {
    let page: Page<_> = client.get(&format!("runs/{run}/artifacts")).await?;
    Ok(page.items)
}

/// Makes the directory if it is missing.
pub fn open_directory(path: &Path) -> Result<File> {
    let directory = std::fs::create_dir_all(path).and_then(|()| File::open(path));
    directory.with_context(|| format!("cannot write to {}", path.display()))
}

/// One that cannot be saved does not hold up the others. Says whether all were saved.
pub async fn save(client: &Client, run: &str, wanted: &[RunArtifact], to: &Path) -> Result<bool> {
    let (root, mut saved) = (open_directory(to)?, 0);
    for artifact in wanted {
        match save_one(client, run, artifact, root.try_clone()?).await {
            Ok(()) => saved += 1,
            Err(error) => note("error", format!("cannot save {}: {error:#}", artifact.name)),
        }
    }
    let noun = if saved == 1 { "artifact" } else { "artifacts" };
    note("note", format!("saved {saved} {noun} in {}", to.display()));
    Ok(saved == wanted.len())
}

async fn save_one(client: &Client, run: &str, artifact: &RunArtifact, root: File) -> Result<()> {
    let (name, size) = (Path::new(&artifact.name).to_owned(), artifact.size_bytes);
    ensure!(worktree::is_inside(&name), "it would lie outside, or in a .git");
    let route = format!("runs/{run}/artifacts/{}", encode(&artifact.id));
    let answer = client.call(|| client.request(Method::GET, &route)).await?;
    let content =
        answer.bytes_stream().map_err(|error| std::io::Error::other(ApiError::cut(error)));
    let content = SyncIoBridge::new(StreamReader::new(Box::pin(content)));
    tokio::task::spawn_blocking(move || transfer::save_below(&root, &name, content, size)).await?
}
