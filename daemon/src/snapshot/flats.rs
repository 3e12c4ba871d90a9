//! A snapshot's memory as the one file that a VMM can map.
//!
//! These files are a cache: none is flushed, stored in a manifest, or used by a later daemon. A jail
//! has its own link to the one that it maps.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::{Blob, Blobs, Draft, Manifest, changes, sparse};

/// How their names begin, among the blobs.
pub const FLAT: &str = "flat";
const KEPT_UNUSED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Flats {
    /// By the id of a snapshot's last changes, with the time of the last use.
    shared: Mutex<HashMap<String, (Cell, Instant)>>,
}

type Cell = Arc<OnceCell<Flat>>;

/// The file stays for as long as this does.
#[derive(Clone)]
pub struct Flat {
    pub blob: Blob,
    draft: Option<Arc<Draft>>,
}

impl Flats {
    /// With `for_many`, the file is kept for later callers, whose machines then share its pages.
    pub async fn of(
        &self,
        blobs: &Arc<Blobs>,
        manifest: &Manifest,
        mode: u32,
        for_many: bool,
    ) -> io::Result<Flat> {
        let Some(last) = manifest.changes.last() else {
            return Ok(Flat { blob: manifest.memory.clone(), draft: None });
        };
        let cell = {
            let mut shared = self.shared.lock();
            let cell = shared.get(&last.id).map(|(cell, _)| cell.clone()).unwrap_or_default();
            if for_many {
                shared.insert(last.id.clone(), (cell.clone(), Instant::now()));
            }
            cell
        };
        let flatten = async || {
            let (draft, base) = (blobs.draft(FLAT), blobs.path(&manifest.memory));
            let layers: Vec<_> = manifest.changes.iter().map(|layer| blobs.path(layer)).collect();
            let write = move || {
                let sealed = sparse::copy(&base, &draft.path).and_then(|flat| {
                    layers.iter().try_for_each(|layer| changes::apply(layer, &flat))?;
                    draft.seal(mode)
                });
                // At once, since a full disk is the likeliest cause.
                let blob = sealed.inspect_err(|_| drop(std::fs::remove_file(&draft.path)))?;
                io::Result::Ok(Flat { blob, draft: Some(Arc::new(draft)) })
            };
            tokio::task::spawn_blocking(write).await?
        };
        cell.get_or_try_init(flatten).await.cloned()
    }

    /// Lets go of those whose snapshot is gone, or that no machine has mapped for a while.
    pub fn prune(&self, exists: impl Fn(&str) -> bool) {
        self.shared.lock().retain(|id, (cell, used)| {
            let draft = cell.get().and_then(|flat| flat.draft.as_ref());
            if draft.is_some_and(|draft| draft.path.metadata().is_ok_and(|it| it.nlink() > 1)) {
                *used = Instant::now();
            }
            exists(id) && used.elapsed() < KEPT_UNUSED
        });
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::super::manifest::tests::VERSION_1;
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn clones_share_one_file_for_as_long_as_it_is_wanted() {
        let dir = tempfile::tempdir().unwrap();
        let (blobs, flats) = (Blobs::new(dir.path().into()), Flats::default());
        let mut manifest: Manifest = serde_json::from_str(VERSION_1).unwrap();
        fs::write(blobs.path(&manifest.memory), "oooo").unwrap();
        for (id, text) in [("older", "aaa"), ("newer", "b")] {
            let changed = dir.path().join("changed");
            fs::write(&changed, text).unwrap();
            changes::pack(&File::open(changed).unwrap(), &dir.path().join(id)).unwrap();
            manifest.changes.push(Blob { id: id.into(), bytes: 0 });
        }
        let flat =
            async |for_many| flats.of(&blobs, &manifest, 0o444, for_many).await.unwrap().blob;

        assert_ne!(flat(false).await, flat(false).await);
        let (first, second) = tokio::join!(flat(true), flat(true));
        assert_eq!(first, second);
        assert_eq!(fs::read(blobs.path(&first)).unwrap(), b"baao");

        let jail = dir.path().join("jail");
        fs::hard_link(blobs.path(&first), &jail).unwrap();
        for is_mapped in [true, false] {
            tokio::time::advance(KEPT_UNUSED).await;
            flats.prune(|_| true);
            assert_eq!(flat(true).await == first, is_mapped);
            fs::remove_file(&jail).ok();
        }
        let last = flat(true).await;
        flats.prune(|id| id != "newer");
        assert!(!blobs.is_pinned(&last.id));
    }
}
