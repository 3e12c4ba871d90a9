//! A checkpoint is a snapshot of the model's own sandbox, with its name in a label. No other
//! snapshot is restored or deleted here, and the tenant's names for snapshots are not used up.

use blastwall_protocol::rest::{CreateSnapshot, Page, Snapshot};

use crate::limits::CHECKPOINTS;
use crate::rest::{Rest, Result};

const LABEL: &str = "mcp.checkpoint";

pub struct Checkpoint {
    pub name: String,
    pub snapshot_id: String,
}

/// Newest first.
pub async fn list(rest: &Rest, sandbox: &str) -> Result<Vec<Checkpoint>> {
    let route = format!("snapshots?sandbox_id={sandbox}&limit=1000");
    let page: Page<Snapshot> = rest.get(&route).await?;
    let checkpoints = page.items.into_iter().filter_map(|mut snapshot| {
        Some(Checkpoint { name: snapshot.labels.remove(LABEL)?, snapshot_id: snapshot.id })
    });
    Ok(checkpoints.collect())
}

/// It replaces one of the same name, and the oldest past the limit. Gives the names that remain.
pub async fn save(rest: &Rest, sandbox: &str, name: &str) -> Result<Vec<String>> {
    let labels = [(LABEL.to_owned(), name.to_owned())].into();
    let request = CreateSnapshot { labels, ..CreateSnapshot::default() };
    rest.post::<Snapshot>(&format!("sandboxes/{sandbox}/snapshots"), &request).await?;
    let mut kept = Vec::new();
    for checkpoint in list(rest, sandbox).await? {
        if kept.len() < CHECKPOINTS && !kept.contains(&checkpoint.name) {
            kept.push(checkpoint.name);
        } else {
            discard(rest, &checkpoint).await?;
        }
    }
    Ok(kept)
}

/// One that the user has protected stays.
pub async fn discard(rest: &Rest, checkpoint: &Checkpoint) -> Result<()> {
    match rest.delete(&format!("snapshots/{}", checkpoint.snapshot_id)).await {
        Err(failure) if failure.is("snapshot_protected") || failure.is("snapshot_not_found") => {
            Ok(())
        }
        deleted => deleted,
    }
}
