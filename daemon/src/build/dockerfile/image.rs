//! The last sandbox's changes, merged onto the image that it started from.

use std::path::PathBuf;
use std::pin::pin;

use blastwall_oci::{Layer, Limits, merge};
use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;

use super::workshop::{Workshop, in_guest};
use super::{Result, too_large, within};
use crate::build::failure::of_image;
use crate::build::{Base, Job, internal};

/// Returns the new image's path.
pub async fn make(job: &Job, workshop: Workshop<'_>, base: &Base) -> Result<PathBuf> {
    job.step("writing the image");
    let most = job.max_image_bytes();
    let layer = export(&workshop, most).await.map_err(|failure| within("the image", failure))?;
    workshop.close().await?;
    let (bottom, root) = (base.root.clone(), job.dir.join("dockerfile.erofs"));
    let merged = job.blocking(move |cancel| {
        let limits = Limits { expanded_bytes: most, ..Limits::default() };
        let layers = [Layer::from_file(layer).map_err(of_image)?];
        merge(Some(&bottom), &layers, &root, &limits, cancel).map(|_| root).map_err(of_image)
    });
    merged.await.map_err(|failure| within("the image", failure))
}

async fn export(workshop: &Workshop<'_>, most: u64) -> Result<std::fs::File> {
    let job = workshop.job;
    let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(&job.dir).map_err(internal)?);
    let changes = job.service.export_changes(&job.caller, &workshop.id).await?;
    let (mut changes, mut bytes) = (pin!(changes.into_stream()), 0);
    while let Some(chunk) = changes.try_next().await.map_err(in_guest)? {
        bytes += chunk.len() as u64;
        if bytes > most {
            return Err(too_large(most));
        }
        file.write_all(&chunk).await.map_err(internal)?;
    }
    file.flush().await.map_err(internal)?;
    Ok(file.into_std().await)
}
