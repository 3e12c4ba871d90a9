//! Writes a context's files as tar. All belong to root, and names are kept byte for byte.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

/// The PAX record by which a context says that its ignore file has been applied.
pub(super) const FILTERED: &[u8] = b"24 BLASTWALL.filtered=1\n";

const NAME_FIELD: usize = 100;

pub enum Member<'a> {
    Directory,
    File {
        size: u64,
        contents: &'a mut dyn Read,
    },
    Symlink(&'a Path),
    /// To the name of an earlier file.
    HardLink(&'a Path),
}

pub struct TarWriter<W: Write>(Builder<W>);

impl<W: Write> TarWriter<W> {
    pub fn new(sink: W) -> Self {
        Self(Builder::new(sink))
    }

    /// For a context that holds no ignored file, so that no other ignore file is applied to it.
    pub fn filtered(sink: W) -> io::Result<Self> {
        let mut writer = Self::new(sink);
        writer.extend(EntryType::XGlobalHeader, FILTERED)?;
        Ok(writer)
    }

    pub fn add(&mut self, name: &Path, mode: u32, mtime: u64, member: Member) -> io::Result<()> {
        let mut nothing = io::empty();
        let (kind, target, size, contents): (_, _, _, &mut dyn Read) = match member {
            Member::Directory => (EntryType::Directory, None, 0, &mut nothing),
            Member::File { size, contents } => (EntryType::Regular, None, size, contents),
            Member::Symlink(target) => (EntryType::Symlink, Some(target), 0, &mut nothing),
            Member::HardLink(target) => (EntryType::Link, Some(target), 0, &mut nothing),
        };
        let mut header = header(kind, size);
        header.set_mode(mode & 0o7777);
        header.set_mtime(mtime);
        header.as_old_mut().name = self.field(EntryType::GNULongName, name)?;
        if let Some(target) = target {
            header.as_old_mut().linkname = self.field(EntryType::GNULongLink, target)?;
        }
        header.set_cksum();
        let mut contents = contents.take(size);
        self.0.append(&header, &mut contents)?;
        match contents.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it shrank while it was being read")),
        }
    }

    pub fn finish(self) -> io::Result<W> {
        let mut sink = self.0.into_inner()?;
        sink.flush().map(|()| sink)
    }

    /// A name that does not fit goes ahead, in an entry of kind `long`.
    fn field(&mut self, long: EntryType, name: &Path) -> io::Result<[u8; NAME_FIELD]> {
        let name = name.as_os_str().as_bytes();
        if name.len() >= NAME_FIELD {
            self.extend(long, &[name, &[0]].concat())?;
        }
        Ok(std::array::from_fn(|at| name.get(at).copied().unwrap_or(0)))
    }

    fn extend(&mut self, kind: EntryType, contents: &[u8]) -> io::Result<()> {
        let mut header = header(kind, contents.len() as u64);
        header.set_path("extension")?;
        header.set_cksum();
        self.0.append(&header, contents)
    }
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}
