//! A tree as a tar stream for an image: with special files and extended attributes, and without
//! what belongs to the running guest.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use blastwall_protocol::guest::Reply;
use rustix::fs::{lgetxattr, llistxattr, llistxattr_query, major, minor};
use tar::EntryType;

use super::entries::Describer;
use super::pack::{Packer, header};
use super::peer::Peer;
use super::{invalid, rules, tree};
use crate::confine::Use;
use crate::trust::{self, Additions};

pub const XATTR_KEY: &str = "SCHILY.xattr.";

/// The kernel's limit, both on a value and on the list of names.
const XATTR_BYTES: usize = 64 * 1024;

pub fn collect(peer: &mut Peer, given: &Path) -> io::Result<Reply> {
    rules::allow(given, Use::Read)?;
    let path = given.canonicalize()?;
    let metadata = fs::metadata(&path)?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Err(invalid("it is neither a directory nor a regular file"));
    }
    peer.send(&Reply::Entry(Describer::default().describe(given, &metadata)))?;
    let mut collector = Collector::new(peer)?;
    if metadata.is_dir() {
        collector.add(&path, Path::new("."), &metadata)?;
        collector.add_all(&path, Path::new(""))?;
    } else {
        collector.add(&path, Path::new(given.file_name().unwrap_or_default()), &metadata)?;
    }
    collector.finish().map(|()| Reply::End)
}

/// Tells the directories of an image from `/proc`, `/dev` and whatever else is mounted on it.
pub struct ImageBounds {
    /// Those of the root and of `/run`. An overlay gives all its directories one device.
    devices: [u64; 2],
    own_directory: PathBuf,
}

impl ImageBounds {
    pub fn find() -> io::Result<Self> {
        let own_directory = Path::new(crate::RUN_DIRECTORY);
        Ok(Self {
            devices: [fs::metadata("/")?.dev(), fs::metadata("/run")?.dev()],
            own_directory: own_directory.canonicalize().unwrap_or_else(|_| own_directory.into()),
        })
    }

    pub fn is_on_root(&self, directory: &Metadata) -> bool {
        directory.dev() == self.devices[0]
    }

    pub fn hold(&self, directory: &Path, metadata: &Metadata) -> bool {
        self.devices.contains(&metadata.dev()) && !directory.starts_with(&self.own_directory)
    }
}

pub struct Collector<W: Write> {
    packer: Packer<W>,
    pub bounds: ImageBounds,
    additions: Additions,
}

impl<W: Write> Collector<W> {
    pub fn new(sink: W) -> io::Result<Self> {
        let additions = Additions::find(Path::new("/"));
        Ok(Self { packer: Packer::new(sink), bounds: ImageBounds::find()?, additions })
    }

    pub fn finish(self) -> io::Result<()> {
        self.packer.finish()
    }

    /// Adds all below `directory`, by names that start with `prefix`.
    pub fn add_all(&mut self, directory: &Path, prefix: &Path) -> io::Result<()> {
        tree::walk(directory, |name, metadata| {
            let path = directory.join(name);
            if metadata.is_dir() && !self.bounds.hold(&path, metadata) {
                return Ok(false);
            }
            self.add(&path, &prefix.join(name), metadata).map(|()| true)
        })
    }

    pub fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let kind = metadata.file_type();
        let leads_to_anchor = || fs::read_link(path).is_ok_and(|target| trust::is_anchor(&target));
        if kind.is_socket() || trust::is_anchor(path) || kind.is_symlink() && leads_to_anchor() {
            return Ok(());
        }
        let attributes = attributes(path)?;
        let attributes = attributes.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        self.packer.tar.append_pax_extensions(attributes)?;
        if let Some(contents) = self.additions.strip(path) {
            let mut header = header(EntryType::Regular, metadata);
            header.set_size(contents.len() as u64);
            return self.packer.append(header, name, None, contents.as_slice());
        }
        let special = match kind {
            _ if kind.is_fifo() => EntryType::Fifo,
            _ if kind.is_char_device() => EntryType::Char,
            _ if kind.is_block_device() => EntryType::Block,
            _ => return self.packer.add(path, name, metadata),
        };
        let mut header = header(special, metadata);
        header.set_device_major(major(metadata.rdev()))?;
        header.set_device_minor(minor(metadata.rdev()))?;
        self.packer.append(header, name, None, io::empty())
    }

    /// An empty file whose name is all that it says.
    pub fn add_marker(&mut self, name: &Path, metadata: &Metadata) -> io::Result<()> {
        self.packer.append(header(EntryType::Regular, metadata), name, None, io::empty())
    }
}

/// As the keys and values of a PAX header.
fn attributes(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut found = Vec::new();
    if !matches!(llistxattr_query(path), Ok(1..)) {
        return Ok(found);
    }
    let (mut names, mut value) = (vec![0_u8; XATTR_BYTES], vec![0_u8; XATTR_BYTES]);
    let length = llistxattr(path, &mut names[..])?;
    let names = names[..length].split(|&byte| byte == 0).flat_map(str::from_utf8);
    for name in names.filter(|name| !name.is_empty() && !name.starts_with("trusted.")) {
        let length = lgetxattr(path, name, &mut value[..])?;
        found.push((format!("{XATTR_KEY}{name}"), value[..length].to_vec()));
    }
    Ok(found)
}
