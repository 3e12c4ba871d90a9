//! What several sets of rules come to, as paths that exist and hold no links.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use blastwall_protocol::guest::{GuestPath, PathRules};

use super::Subject;
use super::anchor::Anchors;
use super::mount_table::{self, Mount};
use super::placeholders::{Lease, downwards, make_directory};
use super::resolve::{self, Found};
use crate::account::Account;

/// In all sets together. Each costs a few mounts at every start.
const MAX_PATHS: usize = 1024;

#[derive(Debug, Default)]
pub struct Plan {
    /// None lies inside another, or inside what is hidden.
    pub writable: Vec<PathBuf>,
    /// None lies inside another.
    pub hidden: Vec<PathBuf>,
    /// The directories and links that lead to what is hidden. Were one renamed or replaced, the
    /// next request would hide something else.
    pub pinned: BTreeSet<PathBuf>,
}

impl Plan {
    pub fn make(
        anchors: &Anchors,
        sets: &[PathRules],
        mounts: &[Mount],
        subject: Subject,
        lease: &mut Lease,
    ) -> anyhow::Result<Self> {
        let count = |set: &PathRules| set.hidden.len() + set.writable.as_ref().map_or(0, Vec::len);
        let count: usize = sets.iter().map(count).sum();
        ensure!(count <= MAX_PATHS, "they name {count} paths, and the limit is {MAX_PATHS}");
        let mut plan = Self { writable: vec!["/".into()], ..Self::default() };
        let mut hidden = Vec::new();
        for set in sets {
            // Recorded before anything runs confined. Only a relative path makes a failure matter.
            let _ = anchors.home(&set.base_user);
            if let Some(paths) = &set.writable {
                let allowed = resolve_writable(anchors, set, paths)?;
                // One may be another request's placeholder, whose removal would undo its mount.
                allowed.iter().try_for_each(|path| lease.resolve(path).map(drop))?;
                plan.writable = intersection(&plan.writable, &allowed);
            }
            for path in &set.hidden {
                let resolved = anchors.absolute(set, path);
                let resolved = resolved.and_then(|path| Ok(lease.resolve(&path)?));
                let resolved = resolved.with_context(|| format!("hide `{path}`"))?;
                ensure!(resolved.path.parent().is_some(), "`{path}` would hide everything");
                plan.pinned.extend(resolved.passed);
                hidden.push((resolved.path, resolved.found));
            }
        }
        plan.writable.retain(|path| !hidden.iter().any(|(above, _)| path.starts_with(above)));
        let owner = sets.first().map_or("root", |set| &set.base_user);
        for path in &plan.writable {
            make_writable(path, owner, mounts)
                .with_context(|| format!("make {}", path.display()))?;
        }
        hidden.sort_by(|a, b| a.0.cmp(&b.0));
        for (path, found) in hidden {
            plan.hide(&path, found, mounts, lease)
                .with_context(|| format!("hide {}", path.display()))?;
        }
        let procs = mounts.iter().filter(|mount| mount.filesystem == "proc");
        for mount in procs.filter(|_| subject == Subject::FileRequest) {
            let reached = mount_table::holding(mounts, &mount.point);
            let reached = reached.is_ok_and(|top| top.point == mount.point);
            ensure!(reached, "the proc filesystem at {} is out of reach", mount.point.display());
            plan.cover(&mount.point);
        }
        plan.hidden = outermost(plan.hidden);
        plan.writable.retain(|path| !is_within(path, &plan.hidden) && path.exists());
        Ok(plan)
    }

    fn hide(
        &mut self,
        path: &Path,
        found: Found,
        mounts: &[Mount],
        lease: &mut Lease,
    ) -> anyhow::Result<()> {
        // The file that blocks a path is pinned, so the path cannot come to exist.
        if found == Found::Blocked || is_within(path, &self.hidden) {
            return Ok(());
        }
        if found == Found::Absent {
            if !can_be_made(path, mounts)? {
                return Ok(());
            }
            lease.make(path)?;
        }
        self.cover(path);
        let holder = mount_table::holding(mounts, path)?;
        for other in mounts {
            if let Some(alias) = holder.alias(path, other)
                && other.open(&alias)?.is_some()
            {
                self.cover(&alias);
            }
        }
        Ok(())
    }

    fn cover(&mut self, path: &Path) {
        self.pinned.extend(downwards(path).map(Path::to_owned));
        self.hidden.push(path.to_owned());
    }
}

pub fn is_within(path: &Path, tops: &[PathBuf]) -> bool {
    tops.iter().any(|top| path.starts_with(top))
}

pub fn overlaps(path: &Path, tops: &[PathBuf]) -> bool {
    tops.iter().any(|top| path.starts_with(top) || top.starts_with(path))
}

fn resolve_writable(
    anchors: &Anchors,
    set: &PathRules,
    paths: &[GuestPath],
) -> anyhow::Result<Vec<PathBuf>> {
    let named = paths.iter().map(|path| anchors.absolute(set, path));
    let mut allowed = Vec::new();
    for path in named.collect::<anyhow::Result<BTreeSet<_>>>()? {
        match follow_image_links(anchors, &path) {
            Ok(real) => allowed.push(real),
            // What a command may do inside one writable path must not keep the next from starting.
            Err(_) if is_within(&path, &allowed) => {}
            Err(error) => return Err(error.context(format!("make {} writable", path.display()))),
        }
    }
    Ok(allowed)
}

/// Any other link may have been made by an earlier command, to widen this one's rules.
fn follow_image_links(anchors: &Anchors, path: &Path) -> anyhow::Result<PathBuf> {
    let resolved = resolve::resolve(path, true)?;
    if let Some(link) = resolved.links.iter().find(|link| !anchors.is_from_image(link)) {
        let (link, real) = (link.path.display(), resolved.path.display());
        bail!("{link} is a link that the image does not have; if {real} is meant, name that");
    }
    ensure!(resolved.found != Found::Blocked, "a file stands in place of one of its directories");
    Ok(resolved.path)
}

fn make_writable(path: &Path, user: &str, mounts: &[Mount]) -> anyhow::Result<()> {
    if path.exists() || !can_be_made(path, mounts)? {
        return Ok(());
    }
    let account = Account::lookup(user)?;
    for directory in downwards(path) {
        make_directory(directory, Some((account.uid, account.gid)))?;
    }
    Ok(())
}

fn can_be_made(path: &Path, mounts: &[Mount]) -> anyhow::Result<bool> {
    let nearest = path.ancestors().find(|parent| parent.exists()).unwrap_or(path);
    Ok(mount_table::holding(mounts, nearest)?.takes_files())
}

fn intersection(left: &[PathBuf], right: &[PathBuf]) -> Vec<PathBuf> {
    let both = left.iter().chain(right);
    outermost(
        both.filter(|path| is_within(path, left) && is_within(path, right)).cloned().collect(),
    )
}

fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|path, kept| path.starts_with(kept));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_both_sets_allow_is_writable() {
        let paths = |text: &str| -> Vec<_> { text.split_whitespace().map(PathBuf::from).collect() };
        for (left, right, both) in [
            ("/", "/a/b /a /a.b /a/c", "/a /a.b"),
            ("/a /tmp", "/a/b /etc /tmpx", "/a/b"),
            ("/a/b", "/", "/a/b"),
            ("/a", "", ""),
        ] {
            assert_eq!(intersection(&paths(left), &paths(right)), paths(both));
        }
    }
}
