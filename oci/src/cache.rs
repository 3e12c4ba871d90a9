//! Downloaded layers, stored once for all tenants.
//!
//! ```text
//! v1/partial/                     downloads in progress
//! v1/layers/ALGORITHM-HEX/blob    the layer; its mtime is its last use
//! v1/layers/ALGORITHM-HEX/SCOPE   an empty file for each scope that has downloaded it
//! ```
//!
//! Knowing a digest proves nothing. A layer is a hit only for a scope (a tenant and a repository)
//! that has itself downloaded every byte; any other scope neither gets it nor waits for it.
//! Each hit is hashed again, so nothing here needs to be synced.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Digest, Reference, Result};

const BLOB: &str = "blob";

#[derive(Clone)]
pub struct LayerCache(Arc<Shared>);

struct Shared {
    partial: PathBuf,
    layers: PathBuf,
    /// Keeps a removal from falling between the steps of a publication.
    changing: Mutex<()>,
    turns: Mutex<HashMap<PathBuf, Weak<Semaphore>>>,
}

impl LayerCache {
    /// Removes partial downloads, so only one process may use `dir`. Blocks.
    pub fn open(dir: &Path) -> Result<Self> {
        let (partial, layers) = (dir.join("v1/partial"), dir.join("v1/layers"));
        remove(&partial)?;
        for directory in [&partial, &layers] {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        }
        let shared =
            Shared { partial, layers, changing: Mutex::default(), turns: Mutex::default() };
        Ok(Self(Arc::new(shared)))
    }

    /// Removes the least recently used layers, and gives the bytes that are kept. Blocks.
    ///
    /// A pull or a merge in progress is not harmed, since it holds its layers open.
    pub fn prune(&self, max_bytes: u64) -> Result<u64> {
        let _changing = self.0.changing.lock();
        let mut layers = Vec::new();
        for entry in fs::read_dir(&self.0.layers)? {
            let directory = entry?.path();
            match fs::metadata(directory.join(BLOB)) {
                Ok(blob) => layers.push((blob.modified()?, blob.len(), directory)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => remove(&directory)?,
                Err(error) => return Err(error.into()),
            }
        }
        layers.sort();
        let mut kept: u64 = layers.iter().map(|(_, size, _)| size).sum();
        for (_, size, directory) in layers {
            if kept <= max_bytes {
                break;
            }
            remove(&directory)?;
            kept -= size;
        }
        Ok(kept)
    }

    /// Waits until no other pull in this scope is at work on the layer.
    pub(crate) async fn claim(
        &self,
        tenant: &str,
        reference: &Reference,
        digest: &Digest,
    ) -> Result<Claim> {
        let scope = format!("{}/{} {tenant}", reference.registry(), reference.repository());
        let directory = self.0.layers.join(format!("{}-{}", digest.algorithm(), digest.hex()));
        let proof = directory.join(Digest::sha256(scope.as_bytes()).hex());
        let turn = self.queue(&proof).acquire_owned().await.map_err(io::Error::other)?;
        let cache = Arc::clone(&self.0);
        Ok(Claim { cache, digest: digest.clone(), directory, proof, _turn: turn })
    }

    fn queue(&self, proof: &Path) -> Arc<Semaphore> {
        let mut turns = self.0.turns.lock();
        turns.retain(|_, queue| queue.strong_count() > 0);
        turns.get(proof).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(1));
            turns.insert(proof.into(), Arc::downgrade(&queue));
            queue
        })
    }
}

/// One scope's turn at one layer. Its methods block.
pub(crate) struct Claim {
    cache: Arc<Shared>,
    digest: Digest,
    directory: PathBuf,
    proof: PathBuf,
    _turn: OwnedSemaphorePermit,
}

impl Claim {
    /// The layer, if this scope has downloaded it before and it is still whole.
    pub(crate) fn cached(&self) -> Result<Option<File>> {
        let file =
            match fs::metadata(&self.proof).and_then(|_| File::open(self.directory.join(BLOB))) {
                Ok(file) => file,
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                Err(error) => return Err(error.into()),
            };
        if !self.digest.hasher().consume(&file, || Ok(())).is_ok_and(|found| found == self.digest) {
            let _changing = self.cache.changing.lock();
            remove(&self.directory)?;
            return Ok(None);
        }
        file.set_modified(SystemTime::now())?;
        Ok(Some(file))
    }

    /// A file that vanishes unless it is published.
    pub(crate) fn begin(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(&self.cache.partial)?)
    }

    /// Stores a verified download, in place of another scope's copy if there is one.
    pub(crate) fn publish(&self, download: NamedTempFile) -> Result<File> {
        download.as_file().set_modified(SystemTime::now())?;
        let _changing = self.cache.changing.lock();
        fs::create_dir_all(&self.directory)?;
        let file = download.persist(self.directory.join(BLOB)).map_err(|failed| failed.error)?;
        File::create(&self.proof)?;
        Ok(file)
    }
}

fn remove(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
