//! Stores the pages that a VMM has saved, as one more layer over the memory that it had before.
//!
//! Firecracker reports a changed page only once. So its machine keeps the list of its last
//! snapshot's layers, and links to them, which outlast that snapshot and a restart of the daemon.
//! The saved pages are dropped only after that list has them, and saving a page twice does no harm.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use crate::snapshot::{Blob, Blobs, Draft, Pin, changes, sparse};

/// In a machine's directory.
const DIRECTORY: &str = "layers.1";
const LIST: &str = "list.json";
/// Past this many, they are merged, so that a restore's work stays bounded.
const MAX_CHANGES: usize = 8;

/// A whole memory file, then the changes to it, oldest first.
pub struct Layers {
    pub memory: Blob,
    pub changes: Vec<Blob>,
    _pin: Pin,
}

impl Layers {
    pub fn new(blobs: &Arc<Blobs>, memory: Blob, changes: Vec<Blob>) -> Self {
        let _pin = blobs.pin(changes.iter().chain([&memory]).map(|blob| &blob.id));
        Self { memory, changes, _pin }
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        std::iter::once(&self.memory).chain(&self.changes)
    }

    /// With the pages of `saved` on top, written to `draft`.
    pub fn and(mut self, blobs: &Arc<Blobs>, saved: &Path, draft: &Draft) -> io::Result<Self> {
        let mut pages = File::open(saved)?;
        let stored_bytes: u64 = self.changes.iter().map(|layer| layer.bytes).sum();
        if self.changes.len() >= MAX_CHANGES || stored_bytes > self.memory.bytes {
            let merged = tempfile::tempfile_in(saved.parent().unwrap_or(saved))?;
            merged.set_len(self.memory.bytes)?;
            for layer in self.changes.drain(..) {
                changes::apply(&blobs.path(&layer), &merged)?;
            }
            sparse::overlay(&pages, &merged)?;
            pages = merged;
        }
        changes::pack(&pages, &draft.path)?;
        self.changes.push(draft.seal(0o444)?);
        Ok(Self::new(blobs, self.memory, self.changes))
    }

    pub fn remember(&self, blobs: &Blobs, machine: &Path) -> io::Result<()> {
        let dir = machine.join(DIRECTORY);
        fs::create_dir_all(&dir)?;
        self.blobs().try_for_each(|layer| link(&blobs.path(layer), &dir.join(&layer.id)))?;
        fs::write(dir.join("draft"), serde_json::to_vec(&(&self.memory, &self.changes))?)?;
        fs::rename(dir.join("draft"), dir.join(LIST))?;
        for entry in fs::read_dir(&dir)? {
            let name = entry?.file_name();
            if name != LIST && self.blobs().all(|layer| name != *layer.id) {
                fs::remove_file(dir.join(name))?;
            }
        }
        Ok(())
    }

    /// What the machine has remembered. Layers that were collected meanwhile are blobs again.
    pub fn recall(blobs: &Arc<Blobs>, machine: &Path) -> io::Result<Option<Self>> {
        let dir = machine.join(DIRECTORY);
        let (memory, changes) = match fs::read(dir.join(LIST)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            list => serde_json::from_slice(&list?)?,
        };
        let this = Self::new(blobs, memory, changes);
        this.blobs().try_for_each(|layer| link(&dir.join(&layer.id), &blobs.path(layer)))?;
        Ok(Some(this))
    }
}

fn link(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::snapshot::sparse::PAGE;

    #[tokio::test]
    async fn many_saves_stay_few_layers_and_outlast_their_snapshots() {
        const PAGES: usize = 32;
        let [store, machine] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (blobs, machine) = (Blobs::new(store.path().into()), machine.path());
        let mut expected = vec![1; PAGES * PAGE as usize];
        let base = blobs.draft("memory");
        fs::write(&base.path, &expected).unwrap();
        let first = Layers::new(&blobs, base.seal(0o444).unwrap(), Vec::new());
        first.remember(&blobs, machine).unwrap();
        drop((base, first));

        for turn in 0..3 * MAX_CHANGES {
            blobs.collect(async { Ok(HashSet::new()) }).await.unwrap();
            assert_eq!(fs::read_dir(store.path()).unwrap().count(), 0);
            let saved = File::create(machine.join("saved")).unwrap();
            saved.set_len(expected.len() as u64).unwrap();
            for page in [turn * 7 % PAGES, 3] {
                let bytes = &mut expected[page * PAGE as usize..][..PAGE as usize];
                bytes.fill(turn as u8);
                saved.write_all_at(bytes, page as u64 * PAGE).unwrap();
            }
            let before = Layers::recall(&blobs, machine).unwrap().unwrap();
            let layers =
                before.and(&blobs, &machine.join("saved"), &blobs.draft("memory")).unwrap();
            layers.remember(&blobs, machine).unwrap();

            assert_eq!(layers.changes.len(), turn % MAX_CHANGES + 1);
            let kept = fs::read_dir(machine.join(DIRECTORY)).unwrap().count();
            assert_eq!(kept, layers.blobs().count() + 1);
            let path = machine.join(format!("flat-{turn}"));
            let flat = sparse::copy(&blobs.path(&layers.memory), &path).unwrap();
            for layer in &layers.changes {
                changes::apply(&blobs.path(layer), &flat).unwrap();
            }
            assert!(fs::read(path).unwrap() == expected, "after save {turn}");
        }
    }
}
