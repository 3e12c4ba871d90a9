//! The directory of immutable files that snapshots are made of.
//!
//! A blob is deleted only if no stored manifest names it and nothing has pinned it at any moment
//! since before the manifests were read. So whoever makes a blob holds its pin until it is stored.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Blob, Manifest};
use crate::id::Id;

pub struct Blobs {
    dir: PathBuf,
    pins: Mutex<Pins>,
    /// Signalled when something may have become garbage.
    pub unpinned: Notify,
}

#[derive(Default)]
struct Pins {
    counts: HashMap<String, usize>,
    /// All that has been pinned since the running collection began.
    spared: Option<HashSet<String>>,
}

pub struct Pin {
    blobs: Arc<Blobs>,
    ids: Vec<String>,
}

/// A manifest whose blobs stay for as long as it does.
#[derive(Clone)]
pub struct Pinned(Arc<(Manifest, Pin)>);

/// A blob being written, at `path`.
pub struct Draft {
    pub path: PathBuf,
    pin: Pin,
}

#[derive(Debug, thiserror::Error)]
#[error("its {part} file, {id}, {problem}")]
pub struct Damaged {
    pub part: &'static str,
    id: String,
    problem: String,
}

impl Blobs {
    pub fn new(dir: PathBuf) -> Arc<Self> {
        Arc::new(Self { dir, pins: Mutex::default(), unpinned: Notify::new() })
    }

    pub fn path(&self, blob: &Blob) -> PathBuf {
        self.dir.join(&blob.id)
    }

    pub fn pin<'a>(self: &Arc<Self>, ids: impl IntoIterator<Item = &'a String>) -> Pin {
        let ids: Vec<_> = ids.into_iter().cloned().collect();
        let mut pins = self.pins.lock();
        for id in &ids {
            *pins.counts.entry(id.clone()).or_default() += 1;
        }
        if let Some(spared) = &mut pins.spared {
            spared.extend(ids.iter().cloned());
        }
        Pin { blobs: self.clone(), ids }
    }

    pub fn is_pinned(&self, id: &str) -> bool {
        self.pins.lock().counts.contains_key(id)
    }

    pub fn hold(self: &Arc<Self>, manifest: Manifest) -> Pinned {
        let pin = self.pin(manifest.blobs().map(|(_, blob)| &blob.id));
        Pinned(Arc::new((manifest, pin)))
    }

    /// For a snapshot that is safe in the bucket, so that its local copies may go.
    pub fn shelve(self: &Arc<Self>, manifest: Manifest) -> Pinned {
        Pinned(Arc::new((manifest, self.pin([]))))
    }

    pub fn directory(&self) -> &Path {
        &self.dir
    }

    pub fn draft(self: &Arc<Self>, part: &str) -> Draft {
        let id = format!("{part}-{}", Id::generate());
        Draft { path: self.dir.join(&id), pin: self.pin([&id]) }
    }

    /// Moves a file in as `blob`, which the caller has pinned, unless that is there already.
    pub fn adopt(&self, path: &Path, blob: &Blob) -> io::Result<()> {
        if !blob.is_whole_at(&self.path(blob)) {
            let file = File::open(path)?;
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.sync_all()?;
            fs::rename(path, self.path(blob))?;
        }
        self.flush([])
    }

    /// Makes sealed blobs, and their names, outlast a power failure.
    pub fn flush<'a>(&self, blobs: impl IntoIterator<Item = &'a Blob>) -> io::Result<()> {
        blobs.into_iter().try_for_each(|blob| File::open(self.path(blob))?.sync_all())?;
        File::open(&self.dir)?.sync_all()
    }

    pub fn verify<'a>(
        &self,
        blobs: impl IntoIterator<Item = (&'static str, &'a Blob)>,
    ) -> Result<(), Damaged> {
        for (part, blob) in blobs {
            let problem = match self.path(blob).metadata() {
                Ok(file) if file.len() == blob.bytes => continue,
                Ok(file) if file.len() < blob.bytes => {
                    format!("is truncated to {} of {} bytes", file.len(), blob.bytes)
                }
                Ok(file) => format!("has {} bytes, not {}", file.len(), blob.bytes),
                Err(error) => format!("cannot be read: {error}"),
            };
            return Err(Damaged::new(part, blob, problem));
        }
        Ok(())
    }

    /// The host disk space that a snapshot needs beyond its guest image, shared or not.
    pub fn space(&self, manifest: &Manifest) -> u64 {
        let space = |(_, blob)| Some(self.path(blob).metadata().ok()?.blocks() * 512);
        manifest.saved().map(space).sum::<Option<u64>>().unwrap_or(manifest.space_bytes)
    }

    /// Deletes what is neither pinned nor among the ids that `stored` gives. Not reentrant.
    pub async fn collect(
        self: &Arc<Self>,
        stored: impl Future<Output = anyhow::Result<HashSet<String>>>,
    ) -> anyhow::Result<()> {
        {
            let mut pins = self.pins.lock();
            pins.spared = Some(pins.counts.keys().cloned().collect());
        }
        let this = self.clone();
        let result = match stored.await {
            Ok(stored) => Ok(tokio::task::spawn_blocking(move || this.sweep(&stored)).await??),
            Err(error) => Err(error),
        };
        self.pins.lock().spared = None;
        result
    }

    fn sweep(&self, stored: &HashSet<String>) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let id = entry.file_name().to_string_lossy().into_owned();
            // A directory holds a download that is under way.
            if stored.contains(&id) || entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                continue;
            }
            // Freeing a large file is slow. Holding it open moves that out from under the lock.
            let _held = File::open(entry.path());
            let pins = self.pins.lock();
            if pins.spared.as_ref().is_some_and(|spared| !spared.contains(&id)) {
                fs::remove_file(entry.path()).or_else(|e| {
                    if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) }
                })?;
            }
        }
        Ok(())
    }
}

impl Damaged {
    pub fn new(part: &'static str, blob: &Blob, problem: String) -> Self {
        Self { part, id: blob.id.clone(), problem }
    }
}

impl Draft {
    /// Ends the writing. The draft must be kept until a manifest holds the blob.
    pub fn seal(&self, mode: u32) -> io::Result<Blob> {
        let file = File::open(&self.path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(Blob { id: self.pin.ids[0].clone(), bytes: file.metadata()?.len() })
    }
}

impl Deref for Pinned {
    type Target = Manifest;

    fn deref(&self) -> &Manifest {
        &self.0.0
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.blobs.pins.lock();
        for id in &self.ids {
            match pins.counts.get_mut(id) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    pins.counts.remove(id);
                    self.blobs.unpinned.notify_one();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(blobs: &Arc<Blobs>) -> (Draft, Blob) {
        let draft = blobs.draft("disk");
        fs::write(&draft.path, b"data").unwrap();
        let blob = draft.seal(0o644).unwrap();
        (draft, blob)
    }

    #[tokio::test]
    async fn only_what_is_neither_stored_nor_pinned_is_collected() {
        let dir = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(dir.path().into());
        let (_pin, pinned) = written(&blobs);
        let (stored, garbage) = (written(&blobs).1, written(&blobs).1);
        // This one is stored and unpinned just after the manifests were read.
        let (late_pin, late) = written(&blobs);
        let read = async {
            drop(late_pin);
            Ok(HashSet::from([stored.id.clone()]))
        };
        blobs.collect(read).await.unwrap();
        let exists = [&pinned, &stored, &late, &garbage].map(|blob| blobs.path(blob).exists());
        assert_eq!(exists, [true, true, true, false]);
    }

    #[tokio::test]
    async fn nothing_is_collected_when_the_manifests_cannot_be_read() {
        let dir = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(dir.path().into());
        let blob = written(&blobs).1;
        blobs.collect(async { anyhow::bail!("no database") }).await.unwrap_err();
        assert!(blobs.path(&blob).exists());
    }

    #[test]
    fn a_truncated_blob_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(dir.path().into());
        let blob = written(&blobs).1;
        fs::write(blobs.path(&blob), b"da").unwrap();
        let message = blobs.verify([("disk", &blob)]).unwrap_err().to_string();
        assert_eq!(message, format!("its disk file, {}, is truncated to 2 of 4 bytes", blob.id));
    }
}
