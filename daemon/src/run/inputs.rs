//! Picks a cached step's inputs out of the source's archive, which is never unpacked here.
//!
//! They make a new archive that holds only names, contents and the right to execute. The step gets
//! that archive and the cache's key has its hash, so the step can see nothing that the key lacks.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, EntryType, Header};

use super::patterns::Patterns;
use crate::id::sha256_file;
use crate::limits;

/// The library holds an entry's long names and extensions in memory.
const HEADER_BYTES: usize = 1 << 20;
/// The start of 2000. Zip files, which wheels are, hold no time before 1980.
const MODIFIED: u64 = 946_684_800;

pub struct Inputs {
    pub sha256: String,
    pub unmatched: Vec<String>,
}

#[derive(Clone)]
enum Item {
    File { start: u64, size: u64, executable: bool },
    Symlink(PathBuf),
    HardLink(PathBuf),
}

/// Writes the archive to `to`, and takes its contents' size from `room`. The source's own faults
/// are of the kind `InvalidData`.
pub fn extract(
    source: Option<&Path>,
    patterns: &Patterns,
    to: &Path,
    room: &mut u64,
) -> io::Result<Inputs> {
    let mut archive = Builder::new(BufWriter::new(File::create(to)?));
    let mut items = BTreeMap::new();
    if let Some(source) = source {
        let file = File::open(source)?;
        // The history differs with every commit.
        items = scan(&file, |path| patterns.covers(path) && !path.starts_with(".git"))?;
        resolve_links(&file, &mut items)?;
        for (path, item) in &items {
            append(&mut archive, &file, path, item, room)?;
        }
    }
    archive.into_inner()?.flush()?;
    let unmatched = patterns.unmatched(items.keys().map(PathBuf::as_path));
    Ok(Inputs { sha256: sha256_file(to)?, unmatched })
}

fn fault(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

fn malformed(error: io::Error) -> io::Error {
    fault(format!("it is not a whole, uncompressed tar archive ({error})"))
}

/// As in the guest, the last entry of a name is the one that counts.
fn scan(mut file: &File, wanted: impl Fn(&Path) -> bool) -> io::Result<BTreeMap<PathBuf, Item>> {
    file.rewind()?;
    let allowance = Cell::new(HEADER_BYTES);
    let mut archive = Archive::new(Rationed { file, allowance: &allowance });
    let mut items = BTreeMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry.map_err(malformed)?;
        allowance.set(HEADER_BYTES);
        let path = relative(&entry.path()?)?;
        if path.as_os_str().is_empty() || !wanted(&path) {
            continue;
        }
        let target = || match entry.link_name()? {
            Some(name) if name.as_os_str().len() <= limits::PATH_BYTES => Ok(name.into_owned()),
            _ => Err(fault(format!("the link {} has no usable target", path.display()))),
        };
        let item = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => Item::File {
                start: entry.raw_file_position(),
                size: entry.size(),
                executable: entry.header().mode().map_err(malformed)? & 0o100 != 0,
            },
            EntryType::Symlink => Item::Symlink(target()?),
            EntryType::Link => Item::HardLink(relative(&target()?)?),
            EntryType::GNUSparse => return Err(fault(format!("{} is sparse", path.display()))),
            _ => continue,
        };
        items.insert(path, item);
        if items.len() > limits::RUN_INPUT_FILES {
            let most = limits::RUN_INPUT_FILES;
            return Err(fault(format!("more than {most} files match `cache.inputs`")));
        }
    }
    Ok(items)
}

/// A hard link's file need not be an input itself.
fn resolve_links(file: &File, items: &mut BTreeMap<PathBuf, Item>) -> io::Result<()> {
    let target = |item: &Item| match item {
        Item::HardLink(target) => Some(target.clone()),
        _ => None,
    };
    let targets: BTreeSet<_> = items.values().filter_map(target).collect();
    if !targets.is_empty() {
        let found = scan(file, |path| targets.contains(path))?;
        for item in items.values_mut() {
            if let Some(original) = target(item).and_then(|target| found.get(&target)) {
                *item = original.clone();
            }
        }
    }
    Ok(())
}

fn append(
    archive: &mut Builder<impl Write>,
    mut file: &File,
    path: &Path,
    item: &Item,
    room: &mut u64,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mtime(MODIFIED);
    header.set_mode(0o755);
    header.set_size(0);
    match *item {
        Item::File { start, size, executable } => {
            *room = room.checked_sub(size).ok_or_else(|| {
                fault(format!("`cache.inputs` match more than {} bytes", limits::RUN_INPUT_BYTES))
            })?;
            if start + size > file.metadata()?.len() {
                return Err(fault(format!("it ends in the middle of {}", path.display())));
            }
            header.set_entry_type(EntryType::Regular);
            header.set_mode(if executable { 0o755 } else { 0o644 });
            header.set_size(size);
            file.seek(SeekFrom::Start(start))?;
            archive.append_data(&mut header, path, file.take(size))
        }
        Item::Symlink(ref target) => {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, path, target)
        }
        Item::HardLink(_) => Err(fault(format!("{} is a link to no file", path.display()))),
    }
}

fn relative(name: &Path) -> io::Result<PathBuf> {
    if name.as_os_str().len() > limits::PATH_BYTES {
        return Err(fault(format!("a name is longer than {} bytes", limits::PATH_BYTES)));
    }
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(fault(format!("{} leads outside the tree", name.display())));
    }
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

struct Rationed<'a> {
    file: &'a File,
    allowance: &'a Cell<usize>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        let left = self.allowance.get().checked_sub(count);
        self.allowance.set(left.ok_or_else(|| fault("an entry's header is over 1 MiB"))?);
        Ok(count)
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

#[cfg(test)]
mod tests {
    use EntryType::{Link, Regular, Symlink};

    use super::*;

    fn source(entries: &[(EntryType, &str, &str)], mtime: u64) -> Vec<u8> {
        let mut archive = Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(0o664);
            header.set_mtime(mtime);
            header.set_size(if kind == Regular { text.len() as u64 } else { 0 });
            match kind {
                Regular => archive.append_data(&mut header, name, text.as_bytes()).unwrap(),
                _ => archive.append_link(&mut header, name, text).unwrap(),
            }
        }
        archive.into_inner().unwrap()
    }

    fn hash(source: &[u8]) -> io::Result<String> {
        let dir = tempfile::tempdir().unwrap();
        let (from, to) = (dir.path().join("source"), dir.path().join("inputs"));
        std::fs::write(&from, source).unwrap();
        let patterns = Patterns::new("inputs", &["*.lock".into()]).unwrap();
        extract(Some(&from), &patterns, &to, &mut 100).map(|inputs| inputs.sha256)
    }

    #[test]
    fn the_hash_follows_the_inputs_and_nothing_else() {
        let first = hash(&source(&[(Regular, "a.lock", "1"), (Regular, "code", "x")], 1)).unwrap();
        for (same, entries) in [
            (true, &[(Regular, "code", "y"), (Regular, "./a.lock", "1")][..]),
            (true, &[(Regular, "a.lock", "2"), (Regular, "a.lock", "1")]),
            (true, &[(Regular, "other", "1"), (Link, "a.lock", "other")]),
            (false, &[(Regular, "a.lock", "2")]),
            (false, &[(Regular, "b.lock", "1")]),
            (false, &[(Symlink, "a.lock", "1")]),
        ] {
            assert_eq!(hash(&source(entries, 2)).unwrap() == first, same, "{entries:?}");
        }
    }

    #[test]
    fn a_bad_archive_is_the_source_s_fault() {
        let whole = source(&[(Regular, "a.lock", "12345")], 1);
        for (bytes, words) in [
            (vec![7; 2000], "tar archive"),
            (whole[..514].to_vec(), "in the middle"),
            (source(&[(Regular, &"n".repeat(2 * HEADER_BYTES), "")], 1), "over 1 MiB"),
            (source(&[(Regular, "a.lock", &"x".repeat(101))], 1), "more than"),
            (source(&[(Link, "a.lock", "absent")], 1), "no file"),
        ] {
            let error = hash(&bytes).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
