//! The unpacker of `blastwall cp`.
//!
//! Raw bytes would rarely get past a header's checksum, and could name any path of the machine. So
//! the input describes an archive, whose paths all end inside a temporary directory even if the
//! unpacker follows them.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use super::Target;
use crate::transfer::unpack::unpack;

const MAX_ENTRIES: usize = 8;

/// How many times 16 bytes are cut off the end. Then for each entry: its tar type, a digit each for
/// its path and its link's target, and its mode.
pub const UNPACK: Target = Target {
    run,
    seeds: &[
        b"\x005007010\xff1217",
        b"\x00204701077067",
        b"\x0020571207002\xff",
        b"\x4130070007x007",
    ],
};

fn run(input: &[u8]) {
    let Some((cut, entries)) = input.split_first() else { return };
    let top = tempfile::tempdir().unwrap();
    let (target, outside) = (top.path().join("target"), top.path().join("outside"));
    [&target, &outside].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    let victim = outside.join("b");
    fs::write(&victim, "host").unwrap();
    let state = || {
        let facts =
            |path: &Path| path.metadata().map(|m| (m.mode(), m.nlink(), m.mtime())).unwrap();
        (tree(&outside), fs::read(&victim).unwrap(), facts(&outside), facts(&victim))
    };
    let before = state();

    let paths = ["a", "a/b", "c", "./c/b", "b", "", "../outside/b", victim.to_str().unwrap()];
    let links = ["a", "a/b", "c", "b", outside.to_str().unwrap(), victim.to_str().unwrap()];
    let mut builder = tar::Builder::new(Vec::new());
    for &[kind, path, link, mode] in entries.as_chunks().0.iter().take(MAX_ENTRIES) {
        let pick = |digit: u8, count| usize::from(digit % 16) % count;
        let (path, link) = (paths[pick(path, paths.len())], links[pick(link, links.len())]);
        let kind = EntryType::new(kind);
        let data: &[u8] = if kind.is_file() || kind.is_gnu_longname() { b"a" } else { b"" };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        // The owner keeps all rights, so that the directory can be checked and removed.
        header.set_mode(u32::from(mode) << 4 | 0o700);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data).unwrap();
    }
    let archive = builder.into_inner().unwrap();
    let kept = archive.len().saturating_sub(usize::from(*cut) * 16);

    let outcome = unpack(&archive[..kept], &File::open(&target).unwrap());
    assert!(outcome.is_err() || *cut == 0, "a cut archive was accepted");
    assert_eq!(state(), before);
    assert_eq!(fs::read_dir(&top).unwrap().count(), 2);
    for path in tree(&target) {
        let facts = path.symlink_metadata().unwrap();
        assert!(facts.is_file() || facts.is_dir() || facts.is_symlink());
        assert_eq!(facts.permissions().mode() & 0o7000, 0);
        assert!(!path.file_name().unwrap().as_encoded_bytes().starts_with(b".blastwall"));
    }
}

/// Follows no link.
fn tree(directory: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            found.extend(tree(&entry.path()));
        }
        found.push(entry.path());
    }
    found
}
