//! Directories in the bucket: a sandbox's output, and a run's source, log and artifacts.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Context;

use super::Bucket;
use super::transfer::Spoilt;
use crate::snapshot::archive;

/// In a directory: the location of the object that it was last sent as or fetched from. What has
/// that location here is at least as new as the object.
const LOCATION: &str = "object.1";

impl Bucket {
    /// Does nothing for a directory that does not exist.
    pub async fn push(&self, name: &str, dir: &Path) -> anyhow::Result<()> {
        let _turn = self.turn(name).await?;
        if !dir.exists() {
            return Ok(());
        }
        let (parent, own) = dir.parent().zip(dir.file_name()).context("no directory")?;
        let (parent, own) = (parent.to_owned(), own.to_owned());
        let fill = move |out: &mut dyn io::Write| archive::write_tree(out, &parent, own.as_ref());
        let location = self.upload(name, fill).await?;
        // Without it, the directory is only fetched again.
        fs::write(dir.join(LOCATION), location).ok();
        Ok(())
    }

    /// Replaces the directory if the bucket has another one. A damaged one counts as none, since what
    /// it belongs to must still be usable.
    pub async fn pull(&self, name: &str, dir: &Path) -> anyhow::Result<()> {
        let _turn = self.turn(name).await?;
        let Some(location) = self.store.object_location(name).await? else { return Ok(()) };
        if fs::read_to_string(dir.join(LOCATION)).is_ok_and(|own| own == location) {
            return Ok(());
        }
        let (parent, own) = dir.parent().zip(dir.file_name()).context("no directory")?;
        let unpacked = match self.download((name, &location), parent).await {
            Err(error) if error.is::<Spoilt>() => {
                tracing::error!("going on without {name}, which {error}");
                return Ok(());
            }
            unpacked => unpacked?,
        };
        fs::write(unpacked.path().join(own).join(LOCATION), location)?;
        match fs::rename(dir, unpacked.path().join("replaced")) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(fs::rename(unpacked.path().join(own), dir)?),
        }
    }
}
