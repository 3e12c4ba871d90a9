//! Packs a Dockerfile's context. The same files give the same bytes, and no link is followed.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use blastwall_oci::dockerfile::{Ignore, Member, TarWriter};

use crate::text_file;

pub struct Context {
    pub tar: File,
    pub dockerfile: String,
}

pub fn pack(dir: &Path, dockerfile: Option<&Path>) -> Result<Context> {
    ensure!(dir.is_dir(), "the context {} is not a directory", dir.display());
    let path = dockerfile.map_or_else(|| find_dockerfile(dir), Path::to_owned);
    let dockerfile =
        text_file::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let ignore = read_ignore_file(dir, &path)?;
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    let tar = TarWriter::filtered(BufWriter::new(file))?;
    let mut packer = Packer { dir, tar, first_names: HashMap::new(), held: Vec::new() };
    packer.add_all(&ignore)?;
    let mut tar = packer.tar.finish()?.into_inner().map_err(io::Error::from)?;
    tar.rewind()?;
    Ok(Context { tar, dockerfile })
}

fn find_dockerfile(dir: &Path) -> PathBuf {
    let paths = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| dir.join(name));
    paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
}

/// One that is named after the Dockerfile, and lies beside it, replaces the context's.
fn read_ignore_file(dir: &Path, dockerfile: &Path) -> Result<Ignore> {
    let mut own = dockerfile.as_os_str().to_owned();
    own.push(Ignore::FILE);
    let Some(path) = [own.into(), dir.join(Ignore::FILE)].into_iter().find(|path| path.exists())
    else {
        return Ok(Ignore::default());
    };
    let ignore = text_file::read(&path).and_then(|text| Ok(Ignore::parse(&text)?));
    ignore.with_context(|| format!("cannot read {}", path.display()))
}

struct Packer<'a> {
    dir: &'a Path,
    tar: TarWriter<BufWriter<File>>,
    /// By device and inode, for files that have several names.
    first_names: HashMap<(u64, u64), PathBuf>,
    /// Ignored directories on the way to the current entry. They are packed if it is.
    held: Vec<(PathBuf, Metadata)>,
}

impl Packer<'_> {
    fn add_all(&mut self, ignore: &Ignore) -> Result<()> {
        let mut ahead = self.children(Path::new("")).context("cannot list the context")?;
        while let Some(name) = ahead.pop() {
            let children = self.visit(&name, ignore).with_context(|| {
                format!(
                    "cannot pack {}; .dockerignore can leave it out",
                    self.dir.join(&name).display()
                )
            });
            ahead.extend(children?);
        }
        Ok(())
    }

    /// Last first.
    fn children(&self, name: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.dir.join(name))?;
        let mut names = entries
            .map(|entry| Ok(name.join(entry?.file_name())))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort_by(|one, other| other.cmp(one));
        Ok(names)
    }

    /// Returns the entries inside it that are to be visited.
    fn visit(&mut self, name: &Path, ignore: &Ignore) -> io::Result<Vec<PathBuf>> {
        let excluded = ignore.excludes(name);
        if excluded && !ignore.may_except_below(name) {
            return Ok(Vec::new());
        }
        let metadata = fs::symlink_metadata(self.dir.join(name))?;
        let children = if metadata.is_dir() { self.children(name)? } else { Vec::new() };
        self.held.retain(|(parent, _)| name.starts_with(parent));
        self.held.push((name.to_owned(), metadata));
        if !excluded {
            let due = std::mem::take(&mut self.held);
            due.iter().try_for_each(|(name, metadata)| self.add(name, metadata))?;
        }
        Ok(children)
    }

    /// Sockets, FIFOs and devices are left out.
    fn add(&mut self, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let path = self.dir.join(name);
        let (mode, mtime) = (metadata.mode(), metadata.mtime().try_into().unwrap_or(0));
        if metadata.is_dir() {
            return self.tar.add(name, mode, mtime, Member::Directory);
        } else if metadata.is_symlink() {
            return self.tar.add(name, mode, mtime, Member::Symlink(&fs::read_link(path)?));
        } else if !metadata.is_file() {
            return Ok(());
        }
        if metadata.nlink() > 1 {
            let inode = (metadata.dev(), metadata.ino());
            let first = self.first_names.entry(inode).or_insert_with(|| name.to_owned());
            if first != name {
                return self.tar.add(name, mode, mtime, Member::HardLink(first));
            }
        }
        let member = Member::File { size: metadata.len(), contents: &mut File::open(path)? };
        self.tar.add(name, mode, mtime, member)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        dir
    }

    fn bytes(dir: &Path, dockerfile: Option<&Path>) -> Vec<u8> {
        let mut bytes = Vec::new();
        pack(dir, dockerfile).unwrap().tar.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn names(bytes: &[u8]) -> Vec<String> {
        let mut archive = tar::Archive::new(bytes);
        let entries = archive.entries().unwrap().skip(1);
        entries.map(|entry| entry.unwrap().path().unwrap().display().to_string()).collect()
    }

    #[test]
    fn ignored_files_stay_out_and_links_are_not_followed() {
        let dir = tree(&[
            ("Dockerfile", "FROM scratch"),
            (".dockerignore", "\u{feff}*ockerfile*\r\n.dockerignore\r\nlib\r\n!lib/*/keep\r\n"),
            ("Dockerfile.ci", "FROM scratch"),
            ("Dockerfile.ci.dockerignore", "*\n!lib/b"),
            ("lib/a/keep", ""),
            ("lib/a/key", ""),
            ("lib/b/key", ""),
        ]);
        std::os::unix::fs::symlink("lib", dir.path().join("link")).unwrap();
        let packed = bytes(dir.path(), None);
        assert_eq!(names(&packed), ["lib", "lib/a", "lib/a/keep", "link"]);
        assert_eq!(packed, bytes(dir.path(), None));
        let other = bytes(dir.path(), Some(&dir.path().join("Dockerfile.ci")));
        assert_eq!(names(&other), ["lib", "lib/b", "lib/b/key"]);
    }
}
