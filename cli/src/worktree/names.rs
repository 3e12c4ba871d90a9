//! Which names may cross between host and guest, however a filesystem would read them.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

/// The parts that some filesystem takes a name for. Case, invisible characters, trailing dots and
/// spaces and an NTFS stream's name make no difference there, and a backslash separates.
pub fn readings(name: &OsStr) -> Vec<String> {
    let visible: String = name.to_string_lossy().chars().filter(|c| !is_invisible(*c)).collect();
    let folded = visible.to_uppercase().to_lowercase();
    let stem =
        |part: &str| part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']).to_owned();
    folded.split('\\').map(stem).collect()
}

fn is_invisible(c: char) -> bool {
    matches!(u32::from(c), 0x200b..=0x200f | 0x202a..=0x202e | 0x206a..=0x206f | 0xfeff)
}

pub fn is_git(name: &OsStr) -> bool {
    readings(name).iter().any(|part| part == ".git" || part == "git~1")
}

/// Whether a relative path stays below its start, and out of every `.git`.
pub fn is_inside(path: &Path) -> bool {
    let plain = |part| matches!(part, Component::Normal(name) if !is_git(name));
    path != Path::new("") && path.components().all(plain)
}

/// The directories that lead to a relative path, outermost first.
pub fn parents(path: &Path) -> Vec<&Path> {
    let mut parents: Vec<_> = path.ancestors().skip(1).filter(|p| *p != Path::new("")).collect();
    parents.reverse();
    parents
}

/// The first of the directories that lead to `path` that is something else, such as a link.
pub fn obstacle<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    let is_other = |parent: &&Path| root.join(parent).symlink_metadata().is_ok_and(|m| !m.is_dir());
    parents(path).into_iter().find(is_other)
}

/// The links that an absolute path passes, and last where it leads, even if nothing is there yet.
pub fn trail(path: &Path) -> Vec<PathBuf> {
    const MAX_LINKS: usize = 40;
    let (mut resolved, mut rest, mut links) = (PathBuf::new(), path.to_owned(), Vec::new());
    while let Some(part) = rest.components().next() {
        let mut after: PathBuf = rest.components().skip(1).collect();
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
        if let Some(target) = resolved.read_link().ok().filter(|_| links.len() < MAX_LINKS) {
            links.push(resolved.clone());
            resolved.pop();
            after = target.join(after);
        }
        rest = after;
    }
    links.push(resolved.components().collect());
    links
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_leads_outside_or_into_git() {
        let git =
            [".git", "a/.GIT/b", ".git. /b", "GIT~1/b", ".g\u{200c}it", ".git::$X", "a\\.git"];
        for path in git.into_iter().chain(["", "..", "a/../b", "/a"]) {
            assert!(!is_inside(Path::new(path)), "{path:?}");
        }
        for path in [".gitignore", "a.git/b", "git", "...", "a\nb"] {
            assert!(is_inside(Path::new(path)), "{path:?}");
        }
    }
}
