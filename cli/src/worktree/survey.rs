//! Finds the guest's files that count: those that were sent, and new ones that are not ignored.
//! An ignored directory is never entered. The guest's `.gitignore` files are judged by the host's git,
//! in a skeleton that holds only them and directories, so no link of the guest's reaches this disk.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{FileInfo, FileType};
use futures::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;

use super::ignore::Scope;
use super::repository::copy_plain;
use super::sent::Sent;
use super::{git, names};
use crate::client::ApiError;
use crate::console::note;
use crate::transfer::Files;

/// Requests to the guest at a time.
pub const PARALLEL: usize = 8;
const MAX_NEW_ENTRIES: usize = 100_000;
const MAX_PATH_BYTES: usize = 2048;
const MAX_IGNORE_BYTES: usize = 1 << 20;
const MAX_ALL_IGNORE_BYTES: usize = 64 << 20;
const MAX_WARNINGS: usize = 10;

#[derive(Default)]
pub struct Survey {
    /// With their sizes.
    pub files: BTreeMap<PathBuf, u64>,
    /// With their targets.
    pub links: BTreeMap<PathBuf, String>,
    /// The directories with something below them that does not count.
    mixed: HashSet<PathBuf>,
}

struct Entry {
    path: PathBuf,
    kind: FileType,
    size: u64,
    target: String,
}

impl Survey {
    pub async fn take(files: &Files<'_>, root: &Path, sent: &Sent) -> Result<Self> {
        let mut skeleton = Skeleton::new(sent)?;
        let holders: HashSet<_> = sent.files.iter().flat_map(|path| path.ancestors()).collect();
        let most = holders.len() + MAX_NEW_ENTRIES;
        let (mut survey, mut level) = (Self::default(), BTreeSet::from([PathBuf::new()]));
        let (mut seen, mut warnings) = (0, 0);
        while !level.is_empty() {
            let listings = stream::iter(std::mem::take(&mut level));
            let listings = listings.map(|directory| list(files, root, directory, most + 1));
            let (mut listings, mut entries) =
                (listings.buffer_unordered(PARALLEL), BTreeMap::new());
            while let Some(listing) = listings.try_next().await? {
                seen += listing.len();
                ensure!(seen <= most, "there are more than {MAX_NEW_ENTRIES} new files");
                entries.extend(listing.into_iter().map(|entry| (entry.path.clone(), entry)));
            }
            for (path, _) in entries.extract_if(.., |_, entry| !entry.may_cross()) {
                if !path.ends_with(".git") && warnings < MAX_WARNINGS {
                    note("warning", format!("left out {}: git would refuse it", path.display()));
                    warnings += 1;
                }
                survey.leave_out(&path);
            }
            let ignored = skeleton.ignored(files, root, &entries).await?;
            for Entry { path, kind, size, target } in entries.into_values() {
                let was_sent = match kind {
                    FileType::Directory => holders.contains(&*path) && !sent.files.contains(&path),
                    _ => sent.files.contains(&path),
                };
                match kind {
                    _ if ignored.contains(&path) && !was_sent => survey.leave_out(&path),
                    FileType::Directory => drop(level.insert(path)),
                    FileType::File => drop(survey.files.insert(path, size)),
                    FileType::Symlink => drop(survey.links.insert(path, target)),
                    FileType::Other => {}
                }
            }
        }
        Ok(survey)
    }

    fn leave_out(&mut self, path: &Path) {
        self.mixed.extend(path.ancestors().skip(1).map(Path::to_owned));
    }

    /// The largest directories that hold nothing but what counts.
    pub fn whole_directories(&self) -> BTreeSet<PathBuf> {
        let whole = |file: &PathBuf| {
            let parents = file.ancestors().skip(1);
            parents.take_while(|parent| !self.mixed.contains(*parent)).last().map(Path::to_owned)
        };
        self.files.keys().filter_map(whole).collect()
    }
}

impl Entry {
    fn may_cross(&self) -> bool {
        let is_modules = |name| names::readings(name).contains(&".gitmodules".to_owned());
        names::is_inside(&self.path)
            && !(self.kind == FileType::Symlink && self.path.iter().any(is_modules))
    }
}

pub fn exact_path(info: &FileInfo) -> PathBuf {
    git::path(&percent_decode_str(&info.encoded_path).collect::<Vec<_>>())
}

/// What a process that is still running has removed since it was listed.
pub fn is_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.is("file_not_found"))
}

async fn list(files: &Files<'_>, root: &Path, at: PathBuf, most: usize) -> Result<Vec<Entry>> {
    let route = files.route("files/list", &root.join(&at));
    let listing: Vec<FileInfo> = match files.client.collect(&route, most, |_| true).await {
        Err(error) if is_gone(&error) && at != Path::new("") => Vec::new(),
        listing => listing?,
    };
    let entry = |info: FileInfo| {
        let name = exact_path(&info).file_name().map(OsStr::to_owned);
        let name = name.filter(|name| !name.as_bytes().contains(&0));
        let path = at.join(name.context("the guest listed a file without a valid name")?);
        let target = info.link_target.unwrap_or_default();
        ensure!(
            path.as_os_str().len().max(target.len()) <= MAX_PATH_BYTES,
            "a path or a link's target is longer than {MAX_PATH_BYTES} bytes"
        );
        Ok(Entry { path, kind: info.kind, size: info.size_bytes, target })
    };
    listing.into_iter().map(entry).collect()
}

struct Skeleton<'a> {
    sent: &'a Sent,
    /// One for each scope.
    tops: Vec<PathBuf>,
    bytes: usize,
}

impl<'a> Skeleton<'a> {
    fn new(sent: &'a Sent) -> Result<Self> {
        let mut tops = Vec::new();
        for (index, Scope { top, prefix, .. }) in sent.scopes.iter().enumerate() {
            let copy = sent.scratch(&format!("skeleton-{index}"));
            fs::create_dir_all(copy.join(prefix))?;
            for above in prefix.ancestors().skip(1).map(|above| above.join(".gitignore")) {
                copy_plain(&top.join(&above), &copy.join(&above))?;
            }
            tops.push(copy);
        }
        Ok(Self { sent, tops, bytes: 0 })
    }

    /// The entries of each directory come together, and after those of its parent.
    async fn ignored(
        &mut self,
        files: &Files<'_>,
        root: &Path,
        entries: &BTreeMap<PathBuf, Entry>,
    ) -> Result<HashSet<PathBuf>> {
        let scopes = &self.sent.scopes;
        let mut asked = vec![Vec::new(); scopes.len()];
        for Entry { path, kind, .. } in entries.values() {
            let index = Scope::index(scopes, path);
            let place = scopes[index].place(&self.tops[index], path);
            if *kind == FileType::Directory {
                fs::create_dir_all(place)?;
            } else if *kind == FileType::File && path.ends_with(".gitignore") {
                let rules = files.download_bytes(&root.join(path), MAX_IGNORE_BYTES).await;
                let rules = rules.with_context(|| format!("cannot read {}", path.display()))?;
                self.bytes += rules.len();
                ensure!(self.bytes <= MAX_ALL_IGNORE_BYTES, "the .gitignore files are too large");
                fs::write(place, rules)?;
            }
            asked[index].push(&**path);
        }
        let mut ignored = HashSet::new();
        for ((scope, top), paths) in scopes.iter().zip(&self.tops).zip(asked) {
            ignored.extend(scope.ignored(&self.sent.git_dir(), top, &paths).await?);
        }
        Ok(ignored)
    }
}
