//! A tree as a GNU tar stream. FIFOs, sockets and devices are left out.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blastwall_protocol::guest::{MAX_DATA, Reply};
use tar::{Builder, EntryType, Header};

use super::entries::Describer;
use super::peer::Peer;
use super::{content, invalid, present, rules, tree};
use crate::confine::Use;

const NAME_FIELD: usize = 100;

pub fn pack(peer: &mut Peer, path: &Path) -> io::Result<Reply> {
    rules::allow(path, Use::Read)?;
    let metadata = fs::metadata(path)?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Err(invalid("it is neither a directory nor a regular file"));
    }
    peer.send(&Reply::Entry(Describer::default().describe(path, &metadata)))?;
    let mut packer = Packer::new(peer);
    if metadata.is_dir() {
        tree::walk(path, |name, metadata| {
            packer.add(&path.join(name), name, metadata).map(|()| true)
        })?;
    } else {
        packer.add(path, Path::new(path.file_name().unwrap_or_default()), &metadata)?;
    }
    packer.finish().map(|()| Reply::End)
}

pub struct Packer<W: Write> {
    pub tar: Builder<BufWriter<W>>,
    /// By device and inode, for files that have several names.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    pub fn new(sink: W) -> Self {
        let tar = Builder::new(BufWriter::with_capacity(MAX_DATA, sink));
        Self { tar, first_names: HashMap::new() }
    }

    pub fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }

    pub fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        if metadata.is_dir() {
            let name = name.join("");
            return self.append(header(EntryType::Directory, metadata), &name, None, io::empty());
        }
        if metadata.is_symlink() {
            let Some(target) = present(fs::read_link(path))? else { return Ok(()) };
            return self.append(
                header(EntryType::Symlink, metadata),
                name,
                Some(&target),
                io::empty(),
            );
        }
        if !metadata.is_file() {
            return Ok(());
        }
        let Some((file, metadata)) = present(content::open_regular(path))? else { return Ok(()) };
        if metadata.nlink() > 1 {
            let inode = (metadata.dev(), metadata.ino());
            if let Some(first) = self.first_names.get(&inode).cloned() {
                return self.append(
                    header(EntryType::Link, &metadata),
                    name,
                    Some(&first),
                    io::empty(),
                );
            }
            self.first_names.insert(inode, name.to_owned());
        }
        let mut header = header(EntryType::Regular, &metadata);
        header.set_size(metadata.len());
        // The header has promised a size: a file that grows is cut, and one that shrinks is padded.
        self.append(header, name, None, file.chain(io::repeat(0)).take(metadata.len()))
    }

    /// Sets names as bytes. The library tidies link targets, and refuses some long non-UTF-8 names.
    pub fn append(
        &mut self,
        mut header: Header,
        name: &Path,
        target: Option<&Path>,
        data: impl Read,
    ) -> io::Result<()> {
        header.as_old_mut().name = self.name_field(EntryType::GNULongName, name)?;
        if let Some(target) = target {
            header.as_old_mut().linkname = self.name_field(EntryType::GNULongLink, target)?;
        }
        header.set_cksum();
        self.tar.append(&header, data)
    }

    /// A name that does not fit goes ahead, in an entry of kind `long`.
    fn name_field(&mut self, long: EntryType, name: &Path) -> io::Result<[u8; NAME_FIELD]> {
        let name = name.as_os_str().as_bytes();
        if name.len() >= NAME_FIELD {
            let mut header = Header::new_gnu();
            header.set_entry_type(long);
            header.set_mode(0o644);
            header.set_size(name.len() as u64 + 1);
            self.append(header, Path::new("././@LongLink"), None, name.chain(&[0][..]))?;
        }
        let (mut field, length) = ([0; NAME_FIELD], name.len().min(NAME_FIELD));
        field[..length].copy_from_slice(&name[..length]);
        Ok(field)
    }
}

pub fn header(kind: EntryType, metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header
}
