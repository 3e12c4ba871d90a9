//! Works out what each changed file must become, given what the user has done to it meanwhile.
//! It writes nothing in the user's directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::change::{Change, Kind, Version};
use super::git::Git;
use super::names;
use super::sent::Sent;

#[derive(Default)]
pub struct Merged {
    /// From what is there now.
    pub changes: Vec<Change>,
    pub conflicts: Vec<(PathBuf, &'static str)>,
}

pub async fn merge(sent: &Sent, changes: Vec<Change>) -> Result<Merged> {
    let mut merged = Merged::default();
    for Change { path, old, new } in changes {
        let here = match names::obstacle(&sent.source, &path) {
            Some(_) => None,
            None => Version::read(&sent.source.join(&path))
                .with_context(|| format!("cannot read {}", path.display()))?,
        };
        let outcome = match (&old, &here, new) {
            (_, _, new) if here == new => continue,
            (_, _, new) if here == old => Ok(new),
            (None, _, _) => Err("a file of that name is here already"),
            (_, None, _) => Err("it was removed here"),
            (_, _, None) => Err("it was changed here, and removed in the sandbox"),
            (Some(old), Some(here), Some(new)) => {
                let both = merge_file(sent, old, here, &new).await?;
                both.map(Some).ok_or("it was changed here too, in the same place")
            }
        };
        match outcome {
            Ok(new) => merged.changes.push(Change { path, old: here, new }),
            Err(why) => merged.conflicts.push((path, why)),
        }
    }
    Ok(merged)
}

/// The side that differs from `old`, unless both do in different ways.
fn pick<T: PartialEq>(old: T, here: T, new: T) -> Option<T> {
    if here == old || here == new { Some(new) } else { (new == old).then_some(here) }
}

async fn merge_file(
    sent: &Sent,
    old: &Version,
    here: &Version,
    new: &Version,
) -> Result<Option<Version>> {
    let has_link = [old, here, new].iter().any(|version| version.kind == Kind::Link);
    let Some(kind) = pick(old.kind, here.kind, new.kind).filter(|_| !has_link) else {
        return Ok(None);
    };
    if let Some(content) = pick(&old.content, &here.content, &new.content) {
        return Ok(Some(Version { kind, content: content.clone() }));
    }
    let paths = ["merge-here", "merge-old", "merge-new"].map(|name| sent.scratch(name));
    for (path, version) in paths.iter().zip([here, old, new]) {
        fs::write(path, &version.content)?;
    }
    let git = Git::scratch(&sent.git_dir()).args(["merge-file", "--stdout", "--quiet"]);
    // It fails for a conflict, and for a binary file.
    let output = git.args(paths.iter().map(Path::new)).output().await?;
    Ok(output.status.success().then_some(Version { kind, content: output.stdout }))
}
