//! A commit that may be hostile. Its blobs go straight into an archive, exactly as they are stored:
//! nothing is checked out on this host, so no attribute, filter or hook has a say.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{Builder, EntryType, Header};

use super::git::{self, Git};
use super::history::{History, Reach};
use super::repository::Repository;
use super::{names, sent};
use crate::console::note;
use crate::failure::hinted;
use crate::{text_file, transfer};

/// A few small objects can spell a tree of any size.
const MAX_ENTRIES: usize = 500_000;
const MAX_LISTING_BYTES: u64 = 128 << 20;
const MAX_TREE_BYTES: u64 = 4 << 30;
const MAX_LINK_BYTES: u64 = 4095;
/// In one path, as in Linux.
const MAX_LINKS: u32 = 40;

pub struct Commit {
    pub id: String,
    /// As the user gave it.
    pub name: String,
    repository: Repository,
}

struct Entry {
    path: PathBuf,
    mode: u32,
    object: String,
    size: u64,
}

const DIRECTORY: u32 = 0o040000;
const LINK: u32 = 0o120000;
const SUBMODULE: u32 = 0o160000;

impl Commit {
    /// `name` does not start with a dash.
    pub(super) async fn find(repository: Repository, name: &str) -> Result<Self> {
        refuse_ambiguity(&repository, name).await?;
        let question = ["rev-parse", "--quiet", "--verify", &format!("{name}^{{commit}}")];
        let id = Git::asking(&repository.top).args(question).run_or_none().await?;
        let id = id.and_then(|id| String::from_utf8(git::line(id)).ok());
        let id =
            id.filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit())).ok_or_else(|| {
                hinted(
                    format!("{} has no commit `{name}`", repository.top.display()),
                    "fetch it first; a remote's branch is called origin/NAME",
                )
            })?;
        Ok(Self { id, name: name.to_owned(), repository })
    }

    /// Git's name for a directory of this commit.
    fn tree(&self, directory: &Path) -> PathBuf {
        git::path(&[self.id.as_bytes(), b":", directory.as_os_str().as_bytes()].concat())
    }

    /// A small file. Links are followed within the commit.
    pub async fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        ensure!(path.is_relative(), "it must be a path in the repository");
        let scratch = sent::scratch_directory()?;
        let history = History::begin(&self.repository, scratch.path().join("git"))?;
        let git = || Git::scratch(history.git_dir());
        // `cat-file --follow-symlinks` would take a link to `./file` for a dangling one.
        let (mut directory, mut rest, mut links) =
            (PathBuf::new(), self.repository.prefix.join(path), 0);
        loop {
            let mut parts = rest.components();
            let (part, mut after) = (parts.next(), parts.as_path().to_owned());
            match part {
                Some(Component::CurDir) => {}
                Some(Component::ParentDir) if directory.pop() => {}
                Some(Component::Normal(name)) => {
                    let listing = git().args(["ls-tree", "-l", "-z"]);
                    let entries = listing.args([self.tree(&directory)]).read(list).await?;
                    let Some(entry) = entries.into_iter().find(|entry| entry.path == name) else {
                        return Ok(None);
                    };
                    let blob = git().args(["cat-file", "blob", &entry.object]);
                    let content = blob.read(|output| text_file::read_bytes(output));
                    match entry.mode {
                        DIRECTORY => directory.push(name),
                        LINK if links < MAX_LINKS => {
                            after = git::path(&content.await?).join(after);
                            links += 1;
                        }
                        LINK | SUBMODULE => return Ok(None),
                        _ if after == Path::new("") => return content.await.map(Some),
                        _ => return Ok(None),
                    }
                }
                _ => return Ok(None),
            }
            rest = after;
        }
    }

    /// The tree as a tar archive, with a `.git` unless it is only a part of the repository.
    pub async fn pack(&self, reach: Reach) -> Result<File> {
        let scratch = sent::scratch_directory()?;
        let history = History::begin(&self.repository, scratch.path().join("git"))?;
        let git = || Git::scratch(history.git_dir());
        let listing = git().args(["ls-tree", "-r", "-t", "-l", "-z"]);
        let entries = listing.args([self.tree(&self.repository.prefix)]).read(list).await?;

        let blobs = entries.iter().filter(|entry| !matches!(entry.mode, DIRECTORY | SUBMODULE));
        let wanted = blobs.flat_map(|entry| entry.object.bytes().chain(*b"\n")).collect();
        let archive = Builder::new(BufWriter::new(tempfile::tempfile_in(scratch.path())?));
        let blobs = git().args(["cat-file", "--batch", "--buffer"]).input(wanted);
        let mut archive = blobs.read(move |blobs| write(archive, &entries, blobs)).await?;

        if self.repository.prefix == Path::new("") {
            let git_dir = scratch.path().join("finished");
            history.finish_at(&self.id, reach, &git_dir).await?;
            archive.mode(tar::HeaderMode::Deterministic);
            archive.append_dir_all(".git", git_dir)?;
        }
        Ok(archive.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?)
    }
}

/// Git prefers a tag to a branch, and fetching a stranger's branch brings their tags along.
async fn refuse_ambiguity(repository: &Repository, name: &str) -> Result<()> {
    let stem = name.split(['~', '^']).next().unwrap_or(name);
    let places =
        ["tags", "heads", "remotes", "remotes/origin"].map(|at| format!("refs/{at}/{stem}"));
    let question = Git::asking(&repository.top).args(["for-each-ref", "--format=%(refname)"]);
    let listed = question.args(&places).run().await?;
    let exists =
        |place: &String| listed.split(|&byte| byte == b'\n').any(|it| it == place.as_bytes());
    match places[1..].iter().find(|place| exists(place)).filter(|_| exists(&places[0])) {
        Some(branch) => Err(hinted(
            format!("`{stem}` is both a tag and a branch"),
            format!("write it in full, as in {branch}"),
        )),
        None => Ok(()),
    }
}

/// Reads what `ls-tree` prints. Git itself accepts trees that no directory could hold.
fn list(output: &mut dyn BufRead) -> Result<Vec<Entry>> {
    let mut output = output.take(MAX_LISTING_BYTES);
    let (mut entries, mut modes, mut bytes) = (Vec::new(), HashMap::new(), 0_u64);
    loop {
        let mut item = Vec::new();
        output.read_until(0, &mut item)?;
        ensure!(output.limit() > 0, "the commit's paths are longer than 128 MiB together");
        let Some(item) = item.strip_suffix(b"\0") else { return Ok(entries) };
        let entry = parse(item).context("an object of the commit is missing; fetch all of it")?;
        let path = &entry.path;
        let parent = path.parent().filter(|parent| *parent != Path::new(""));
        ensure!(
            names::is_inside(path)
                && parent.is_none_or(|parent| modes.get(parent) == Some(&DIRECTORY))
                && modes.insert(path.clone(), entry.mode).is_none(),
            "the commit has a path that cannot be checked out: {}",
            path.display()
        );
        bytes = bytes.saturating_add(entry.size);
        ensure!(bytes <= MAX_TREE_BYTES, "the commit's files are larger than 4 GiB together");
        ensure!(entries.len() < MAX_ENTRIES, "the commit has more than {MAX_ENTRIES} files");
        entries.push(entry);
    }
}

fn parse(item: &[u8]) -> Option<Entry> {
    let (facts, path) = item.split_at(item.iter().position(|&byte| byte == b'\t')?);
    let facts: Vec<_> = str::from_utf8(facts).ok()?.split_whitespace().collect();
    let [mode, _, object, size] = facts[..] else { return None };
    Some(Entry {
        path: git::path(&path[1..]),
        mode: u32::from_str_radix(mode, 8).ok()?,
        object: object.to_owned(),
        size: if size == "-" { 0 } else { size.parse().ok()? },
    })
}

/// Reads the line that `cat-file --batch` prints before an object. `None` if it is no blob.
fn blob_size(output: &mut dyn BufRead) -> Result<Option<u64>> {
    let mut line = Vec::new();
    output.read_until(b'\n', &mut line)?;
    Ok(match String::from_utf8_lossy(&line).split_whitespace().collect::<Vec<_>>()[..] {
        [_, "blob", size] => size.parse().ok(),
        _ => None,
    })
}

type Archive = Builder<BufWriter<File>>;

fn write(mut archive: Archive, entries: &[Entry], blobs: &mut dyn BufRead) -> Result<Archive> {
    let now = chrono::Utc::now().timestamp().cast_unsigned();
    for Entry { path, mode, size, .. } in entries {
        let mut header = Header::new_gnu();
        header.set_mode(if *mode == 0o100644 { 0o644 } else { 0o755 });
        header.set_mtime(now);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        if let DIRECTORY | SUBMODULE = *mode {
            if *mode == SUBMODULE {
                note("warning", format!("the submodule {} is sent empty", path.display()));
            }
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, path, io::empty())?;
            continue;
        }
        ensure!(blob_size(blobs)? == Some(*size), "git cannot read {}", path.display());
        let mut content = (&mut *blobs).take(*size);
        if *mode != LINK {
            header.set_size(*size);
            archive.append_data(&mut header, path, &mut content)?;
        } else if (1..=MAX_LINK_BYTES).contains(size) {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            transfer::append_link(&mut archive, header, path, &git::path(&target))?;
        } else {
            bail!("the link {} has an empty or overlong target", path.display());
        }
        ensure!(content.limit() == 0, "git stopped within {}", path.display());
        blobs.read_exact(&mut [0])?;
    }
    Ok(archive)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(items: &[(&str, &str, &str)]) -> Result<usize> {
        let item = |(mode, size, path): &(&str, &str, &str)| format!("{mode} x 0 {size}\t{path}\0");
        list(&mut items.iter().map(item).collect::<String>().as_bytes()).map(|all| all.len())
    }

    #[test]
    fn a_tree_that_no_directory_could_hold_is_refused() {
        let (directory, link) = (("040000", "-", "a"), ("120000", "1", "a"));
        let file = |path| ("100644", "1", path);
        assert_eq!(listed(&[directory, file("a/b\tc")]).unwrap(), 2);
        for items in [
            &[link, directory, file("a/b")][..],
            &[link, file("a/b")],
            &[file("../a")],
            &[file("/a")],
            &[("040000", "-", ".GIT")],
            &[("100644", "4294967297", "a")],
            &[("100644", "BAD", "a")],
        ] {
            assert!(listed(items).is_err(), "{items:?}");
        }
    }
}
