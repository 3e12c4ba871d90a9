//! Blobs in the bucket, of which the local directory is then a cache.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail};
use futures::future::try_join_all;

use super::Bucket;
use super::transfer::{Spoilt, UNPACKING};
use crate::snapshot::{Blob, Damaged, archive};

/// Of the one file in an object.
const FILE: &str = "file";
/// An early blob can be collected while a later one is still on its way.
const ROUNDS: usize = 4;

fn name(id: &str) -> String {
    format!("blobs/{id}")
}

/// Blobs, each with the part that it plays.
type Parts<'a> = Vec<(&'static str, &'a Blob)>;

impl Bucket {
    /// Uploads those that the bucket lacks. The caller has them pinned, and names them in a record
    /// soon afterwards.
    pub async fn keep(&self, parts: Parts<'_>) -> anyhow::Result<()> {
        let names: Vec<_> = parts.iter().map(|(_, blob)| name(&blob.id)).collect();
        for _ in 0..ROUNDS {
            let stored = self.store.touch_objects(&names).await?;
            let mut uploads = Vec::new();
            for &(part, blob) in parts.iter().filter(|(_, blob)| !stored.contains(&name(&blob.id)))
            {
                uploads.push(self.keep_one(part, blob));
            }
            if uploads.is_empty() {
                return Ok(());
            }
            try_join_all(uploads).await?;
        }
        bail!("uploads take longer than `storage.collect_after_seconds`")
    }

    async fn keep_one(&self, part: &'static str, blob: &Blob) -> anyhow::Result<()> {
        let name = name(&blob.id);
        let _turn = self.turn(&name).await?;
        if self.store.object_location(&name).await?.is_none() {
            self.blobs.verify([(part, blob)])?;
            self.put_file(&name, &self.blobs.path(blob)).await?;
        }
        Ok(())
    }

    /// Downloads those that this node lacks. The caller has them pinned.
    pub async fn fetch(&self, parts: Parts<'_>) -> anyhow::Result<()> {
        let mut downloads = Vec::new();
        for (part, blob) in parts {
            self.used.lock().insert(blob.id.clone(), SystemTime::now());
            downloads.push(self.fetch_one(part, blob));
        }
        try_join_all(downloads).await.map(drop)
    }

    async fn fetch_one(&self, part: &'static str, blob: &Blob) -> anyhow::Result<()> {
        let (name, path) = (name(&blob.id), self.blobs.path(blob));
        if blob.is_whole_at(&path) {
            return Ok(());
        }
        let _turn = self.turn(&name).await?;
        if blob.is_whole_at(&path) {
            return Ok(());
        }
        self.get_file(&name, &path).await.map_err(|error| match error.downcast() {
            Ok(Spoilt(problem)) => Damaged::new(part, blob, problem).into(),
            Err(error) => error,
        })
    }

    pub async fn put_file(&self, name: &str, path: &Path) -> anyhow::Result<()> {
        let file = File::open(path)?;
        let fill = move |out: &mut dyn std::io::Write| {
            Ok(archive::write_file(out, Path::new(FILE), &file)?)
        };
        self.upload(name, fill).await.map(drop)
    }

    pub async fn get_file(&self, name: &str, path: &Path) -> anyhow::Result<()> {
        let location = self.store.object_location(name).await?;
        let location = location.ok_or_else(|| Spoilt("is not in the bucket".into()))?;
        let dir = self.download((name, &location), path.parent().context("no directory")?).await?;
        Ok(fs::rename(dir.path().join(FILE), path)?)
    }

    /// The local blobs to keep although nothing uses them: of those that are in the bucket, the
    /// most recently used that fit in `cache_mib`.
    pub async fn worth_caching(&self) -> anyhow::Result<HashSet<String>> {
        let (mut idle, mut kept) = (Vec::new(), HashSet::new());
        for entry in fs::read_dir(self.blobs.directory())? {
            let entry = entry?;
            let id = entry.file_name().to_string_lossy().into_owned();
            if let Ok(file) = entry.metadata()
                && file.is_file()
                && !self.blobs.is_pinned(&id)
            {
                let used = self.used.lock().get(&id).copied();
                idle.push((used.unwrap_or(file.modified()?), file.blocks() * 512, id));
            }
        }
        let names: Vec<_> = idle.iter().map(|(.., id)| name(id)).collect();
        let stored = match names.is_empty() {
            true => HashSet::new(),
            false => self.store.stored_objects_among(&names).await?,
        };
        let mut room = u64::from(self.settings.cache_mib) << 20;
        idle.sort();
        for (_, bytes, id) in idle.into_iter().rev() {
            if stored.contains(&name(&id)) && bytes <= room {
                room -= bytes;
                kept.insert(id);
            }
        }
        self.used.lock().retain(|id, _| kept.contains(id) || self.blobs.is_pinned(id));
        Ok(kept)
    }

    /// Removes what an earlier daemon had half unpacked in `dir`.
    pub fn clear_unpacked(dir: &Path) -> std::io::Result<()> {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(UNPACKING) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}
