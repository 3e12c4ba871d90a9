//! Reads the guest's files, and keeps in memory those that differ from what was sent.
//! Contents are compared, since a file that was moved or restored keeps its time.
//! Nothing runs in the guest for this, so no command rule applies and its git is never trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::change::{Change, Kind, Version};
use super::sent::Sent;
use super::survey::{PARALLEL, Survey, is_gone};
use crate::transfer::Files;

/// The old and the new contents of all changed files together.
const MAX_CHANGED_BYTES: u64 = 256 << 20;
const BLOCK: usize = 64 << 10;

enum Found {
    Same,
    Other(Version),
}

struct Comparer {
    tree: PathBuf,
    sent: BTreeSet<PathBuf>,
    wanted: BTreeMap<PathBuf, u64>,
    changed_bytes: AtomicU64,
}

pub async fn changes(files: &Files<'_>, root: &Path, sent: &Sent) -> Result<Vec<Change>> {
    let survey = Survey::take(files, root, sent).await?;
    let directories = survey.whole_directories();
    let comparer = Arc::new(Comparer {
        tree: sent.tree(),
        sent: sent.files.clone(),
        wanted: survey.files,
        changed_bytes: AtomicU64::new(0),
    });
    comparer.check_sizes()?;

    let mut found = BTreeMap::new();
    let whole = directories.into_iter().map(|directory| (directory.clone(), directory));
    fetch(files, root, &comparer, whole.collect(), &mut found).await?;
    // The files beside something ignored, and the further names of one with hard links.
    let rest = comparer.wanted.keys().filter(|path| !found.contains_key(*path));
    let rest = rest.map(|path| (path.clone(), path.with_file_name(""))).collect();
    fetch(files, root, &comparer, rest, &mut found).await?;
    for (path, target) in survey.links {
        let link = comparer.compare_link(&path, target)?;
        found.insert(path, link);
    }

    let paths: BTreeSet<_> = sent.files.iter().chain(found.keys()).cloned().collect();
    let mut changes = Vec::new();
    for path in paths {
        let new = match found.remove(&path) {
            Some(Found::Same) => continue,
            Some(Found::Other(version)) => Some(version),
            None => None,
        };
        changes.push(Change { old: comparer.old(&path)?, path, new });
    }
    Ok(changes)
}

/// Each source comes with the directory that its archive's names start in.
async fn fetch(
    files: &Files<'_>,
    root: &Path,
    comparer: &Arc<Comparer>,
    sources: Vec<(PathBuf, PathBuf)>,
    found: &mut BTreeMap<PathBuf, Found>,
) -> Result<()> {
    let one = async |(source, base): (PathBuf, PathBuf)| {
        let (comparer, within) = (comparer.clone(), source.clone());
        let visit =
            move |found: &mut BTreeMap<_, _>, name: &Path, mode, size, data: &mut dyn Read| {
                let path = base.join(name);
                if path.starts_with(&within) && comparer.wanted.contains_key(&path) {
                    let file = comparer.compare(&path, Kind::of_file(mode), size, data)?;
                    found.insert(path, file);
                }
                Ok(())
            };
        match files.fold_files(&root.join(&source), BTreeMap::new(), visit).await {
            Err(error) if is_gone(&error) => Ok(BTreeMap::new()),
            part => part.with_context(|| format!("cannot read ./{}", source.display())),
        }
    };
    let mut parts = stream::iter(sources).map(one).buffer_unordered(PARALLEL);
    while let Some(part) = parts.try_next().await? {
        found.extend(part);
    }
    Ok(())
}

impl Comparer {
    fn sent_size(&self, path: &Path) -> Option<u64> {
        let metadata = self.sent.contains(path).then(|| self.tree.join(path).symlink_metadata());
        Some(metadata?.ok()?.len())
    }

    /// Refuses at once what the listing shows to be too much.
    fn check_sizes(&self) -> Result<()> {
        let resized =
            self.wanted.iter().filter(|(path, size)| self.sent_size(path) != Some(**size));
        let largest = resized.clone().max_by_key(|(_, size)| **size);
        let total = resized.fold(0, |total: u64, (_, size)| total.saturating_add(*size));
        largest.map_or(Ok(()), |(path, _)| check_total(total, path))
    }

    fn charge(&self, path: &Path, bytes: u64) -> Result<()> {
        let bytes = bytes.min(MAX_CHANGED_BYTES + 1);
        check_total(self.changed_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes, path)
    }

    fn old(&self, path: &Path) -> Result<Option<Version>> {
        let Some(size) = self.sent_size(path) else { return Ok(None) };
        self.charge(path, size)?;
        Ok(Version::read(&self.tree.join(path))?)
    }

    fn compare(&self, path: &Path, kind: Kind, size: u64, data: &mut dyn Read) -> Result<Found> {
        let copy = self.tree.join(path);
        let may_be_same = self.sent.contains(path)
            && copy.symlink_metadata().is_ok_and(|old| {
                old.is_file() && old.len() == size && Kind::of_file(old.mode()) == kind
            });
        let mut content = Vec::new();
        if may_be_same {
            let mut old = File::open(copy)?;
            let Some((offset, block)) = first_difference(&mut old, data)? else {
                return Ok(Found::Same);
            };
            self.charge(path, size)?;
            old.rewind()?;
            old.take(offset).read_to_end(&mut content)?;
            content.extend(block);
        } else {
            self.charge(path, size)?;
        }
        data.read_to_end(&mut content)?;
        ensure!(content.len() as u64 == size, "the archive was cut short");
        Ok(Found::Other(Version { kind, content }))
    }

    /// A listing gives a target as UTF-8, with U+FFFD for other bytes.
    fn compare_link(&self, path: &Path, target: String) -> Result<Found> {
        let old = self.sent.contains(path).then(|| self.tree.join(path).read_link().ok());
        if old.flatten().is_some_and(|old| old.to_string_lossy() == target) {
            return Ok(Found::Same);
        }
        let is_exact = !target.is_empty() && !target.contains(['\0', char::REPLACEMENT_CHARACTER]);
        ensure!(is_exact, "the target of the link {} is not UTF-8", path.display());
        self.charge(path, target.len() as u64)?;
        Ok(Found::Other(Version { kind: Kind::Link, content: target.into_bytes() }))
    }
}

fn check_total(bytes: u64, path: &Path) -> Result<()> {
    let (limit, path) = (MAX_CHANGED_BYTES >> 20, path.display());
    ensure!(bytes <= MAX_CHANGED_BYTES, "the changed files, such as {path}, exceed {limit} MiB");
    Ok(())
}

/// The first block of `new` that differs, with its offset.
fn first_difference(old: &mut File, new: &mut dyn Read) -> io::Result<Option<(u64, Vec<u8>)>> {
    let mut offset = 0;
    loop {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        old.take(BLOCK as u64).read_to_end(&mut ours)?;
        new.take(BLOCK as u64).read_to_end(&mut theirs)?;
        if ours != theirs {
            return Ok(Some((offset, theirs)));
        } else if ours.is_empty() {
            return Ok(None);
        }
        offset += ours.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_are_compared_within_a_bound() {
        let (tree, path) = (tempfile::tempdir().unwrap(), Path::new("file"));
        let old = vec![7; 3 * BLOCK];
        std::fs::write(tree.path().join(path), &old).unwrap();
        let comparer = Comparer {
            tree: tree.path().to_owned(),
            sent: [path.to_owned()].into(),
            wanted: BTreeMap::new(),
            changed_bytes: AtomicU64::new(0),
        };
        let compare = |kind, size, mut data: &[u8]| comparer.compare(path, kind, size, &mut data);
        let size = old.len() as u64;
        assert!(matches!(compare(Kind::File, size, &old), Ok(Found::Same)));
        assert!(matches!(compare(Kind::Executable, size, &old), Ok(Found::Other(_))));
        let mut new = old.clone();
        new[BLOCK + 1] = 8;
        assert!(matches!(compare(Kind::File, size, &new), Ok(Found::Other(v)) if v.content == new));

        let refusal = |size, data| compare(Kind::File, size, data).err().unwrap().to_string();
        assert_eq!(refusal(size, &old[..BLOCK]), "the archive was cut short");
        assert!(refusal(u64::MAX, &old).contains("exceed 256 MiB"));
    }
}
