//! The files inside an image archive, found by name and read where they lie.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use crate::error::{quote, stop_if};
use crate::layer::{Expansion, Packing, Slice};
use crate::limits::{ARCHIVE_MEMBERS, DOCUMENT_BYTES, SYMLINKS_FOLLOWED};
use crate::tarball::{EntryKind, next_entry, padding};
use crate::tree::normalise;
use crate::{Error, Limits, Result};

enum Member {
    File(Slice),
    /// `docker save` stores a repeated layer as a link to the first.
    Link(Vec<u8>),
}

pub(super) struct Members(HashMap<Vec<u8>, Member>);

impl Members {
    pub(super) fn list(
        file: File,
        scratch: &Path,
        limits: &Limits,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        let mut rest = decompressed(Slice::whole(file)?, scratch, limits, cancel)?;
        let mut members = HashMap::new();
        for _ in 0..=ARCHIVE_MEMBERS {
            stop_if(cancel)?;
            let Some(entry) = next_entry(&mut rest)? else { return Ok(Self(members)) };
            let name = normalise(&entry.name)?;
            let data = rest.part(0, entry.stored)?;
            rest = rest.after(entry.stored + padding(entry.stored));
            let member = match entry.kind {
                EntryKind::File { size, .. } if size == entry.stored => Member::File(data),
                EntryKind::File { .. } => {
                    return Err(Error::BadImage(format!(
                        "{} is stored as a sparse file; pack the archive without `--sparse`",
                        quote(name)
                    )));
                }
                EntryKind::Symlink(target) if !target.starts_with(b"/") => {
                    Member::Link(normalise(&[&name[..], b"/../", &target[..]].concat())?)
                }
                EntryKind::Symlink(target) | EntryKind::HardLink(target) => {
                    Member::Link(normalise(&target)?)
                }
                _ => continue,
            };
            members.insert(name, member);
        }
        Err(Error::TooLarge(format!(
            "it is over the limit of {ARCHIVE_MEMBERS} files; was it made by `docker export` in place of `docker save`?"
        )))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name.as_bytes())
    }

    pub(super) fn file(&self, name: &str) -> Result<Slice> {
        let start = normalise(name.as_bytes())?;
        let mut path = &start;
        for _ in 0..SYMLINKS_FOLLOWED {
            match self.0.get(path) {
                Some(Member::File(data)) => return Ok(data.clone()),
                Some(Member::Link(target)) => path = target,
                None => break,
            }
        }
        Err(Error::BadImage(format!("the archive lacks the file {}", quote(name))))
    }

    pub(super) fn document(&self, name: &str) -> Result<Vec<u8>> {
        let data = self.file(name)?;
        if data.length() > DOCUMENT_BYTES {
            return Err(Error::TooLarge(format!(
                "{} in the archive is over the limit of {DOCUMENT_BYTES} bytes",
                quote(name)
            )));
        }
        data.bytes(0, data.length())
    }
}

/// Layers are read out of order and twice, which a compressed stream does not allow.
fn decompressed(
    stored: Slice,
    scratch: &Path,
    limits: &Limits,
    cancel: &AtomicBool,
) -> Result<Slice> {
    if matches!(stored.packing()?, Packing::Plain) {
        return Ok(stored);
    }
    let mut plain = tempfile::tempfile_in(scratch)?;
    Expansion::new(&stored, limits, cancel)?.pour(u64::MAX, |bytes| Ok(plain.write_all(bytes)?))?;
    Slice::whole(plain)
}
