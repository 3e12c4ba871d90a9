//! Picks out the changes that could take effect on the host before the user has read them.
//! It judges the same changes that are then written, and no description of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::change::{Change, Kind, Version};
use super::ignore::Scope;
use super::repository::is_git_dir;
use super::sent::Sent;
use super::{git, names};

/// Each counts as a file or as a directory, at any depth. They are in lower case.
#[rustfmt::skip]
const NAMES: &[(&str, &[&str])] = &[
    ("a shell or a version manager loads it", &[
        ".envrc", ".direnv", ".env", ".autoenv", ".autoenv.zsh", ".mise", ".mise.toml", "mise.toml",
        ".mise.local.toml", "mise.local.toml", ".rtx.toml", ".tool-versions", ".rvmrc", ".bashrc",
        ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".config", ".ssh",
        "rust-toolchain", "rust-toolchain.toml",
    ]),
    ("an editor or a debugger acts on it", &[
        ".vscode", ".idea", ".run", ".zed", ".fleet", ".helix", ".devcontainer", ".devcontainer.json",
        ".exrc", ".vimrc", ".lvimrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".dir-locals.el",
        ".dir-locals-2.el", "rust-analyzer.toml", ".gdbinit", ".lldbinit", ".pdbrc", ".rprofile",
    ]),
    ("version control acts on it", &[
        ".gitattributes", ".gitmodules", ".gitconfig", ".lfsconfig", ".githooks", ".husky",
        ".huskyrc", ".pre-commit-config.yaml", ".pre-commit-config.yml", ".lefthook", "lefthook.yml",
        ".lefthook.yml", "lefthook.yaml", "lefthook.toml", "lefthook-local.yml", ".overcommit.yml",
        ".hg", ".jj", ".sl", ".svn",
    ]),
    ("a coding agent acts on it", &[
        ".claude", "claude.md", "claude.local.md", "agents.md", ".agents", ".codex", ".cursor",
        ".cursorrules", ".gemini", "gemini.md", ".mcp.json", ".aider.conf.yml", ".continue",
        ".windsurf", ".windsurfrules", ".clinerules", ".roo", ".kiro", ".opencode", "opencode.json",
        "opencode.jsonc", "copilot-instructions.md",
    ]),
    ("a package manager or an interpreter loads it", &[
        ".npmrc", ".yarnrc", ".yarnrc.yml", ".yarn", ".pnpmfile.cjs", "bunfig.toml", ".cargo", ".mvn",
        "sitecustomize.py", "usercustomize.py",
    ]),
    ("it decides what a pipeline or a sandbox may do", &[
        ".gitlab-ci.yml", ".circleci", "blastwall.toml", "blastwall-policy.toml",
    ]),
];

/// Each path with the reason.
pub async fn find<'a>(
    sent: &Sent,
    changes: &'a [Change],
) -> Result<BTreeMap<&'a Path, &'static str>> {
    let loaded = loaded_paths(sent);
    let mut found = BTreeMap::new();
    let mut added = vec![Vec::new(); sent.scopes.len()];
    for Change { path, old, new } in changes {
        let place = sent.source.join(path);
        let reason = by_name(path).or_else(|| {
            if loaded.iter().any(|loaded| place.starts_with(loaded) || loaded.starts_with(&place)) {
                Some("git's configuration, a hook or another sensitive file leads to it")
            } else if path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("HEAD"))
                || names::parents(path).iter().any(|parent| is_git_dir(&sent.source.join(parent)))
            {
                Some("git may take its directory for a repository")
            } else if may_stop_ignoring(path, old, new) {
                Some("what it stops ignoring would be sent to the next sandbox")
            } else {
                let leaves = new.as_ref().is_some_and(|new| may_lead_out(sent, path, new));
                leaves.then_some("it is a link that may lead out of the directory")
            }
        });
        if let Some(reason) = reason {
            found.insert(&**path, reason);
        } else if old.is_none() {
            // Git answers for nothing beyond a link.
            let asked = names::obstacle(&sent.source, path).unwrap_or(path);
            added[Scope::index(&sent.scopes, asked)].push((asked, &**path));
        }
    }
    for (scope, added) in sent.scopes.iter().zip(added) {
        let asked: Vec<_> = added.iter().map(|(asked, _)| *asked).collect();
        let ignored = scope.ignored(&sent.git_dir(), &scope.top, &asked).await?;
        let hidden = added.into_iter().filter(|(asked, _)| ignored.contains(*asked));
        found.extend(hidden.map(|(_, path)| (path, "git ignores it here, so no diff may show it")));
    }
    Ok(found)
}

fn by_name(path: &Path) -> Option<&'static str> {
    let parts: Vec<_> = path.iter().flat_map(names::readings).collect();
    let listed = |part: &String| NAMES.iter().find(|(_, names)| names.contains(&&**part));
    if let Some((reason, _)) = parts.iter().find_map(listed) {
        return Some(*reason);
    }
    let in_github = |pair: &[String]| {
        pair[0] == ".github" && ["workflows", "actions", "hooks"].contains(&&*pair[1])
    };
    let last = parts.last()?;
    if parts.windows(2).any(in_github) || last == ".github" {
        Some("a pipeline runs it")
    } else if last.ends_with(".code-workspace") || last.ends_with(".sublime-project") {
        Some("an editor acts on it")
    } else {
        last.starts_with(".envrc.").then_some("a shell loads it")
    }
}

/// Where git's own paths, and the links that have sensitive names, lead on the host.
fn loaded_paths(sent: &Sent) -> Vec<PathBuf> {
    // Such a link is often ignored, and so was not sent.
    let entries = |directory: &Path| -> Vec<PathBuf> {
        let found = fs::read_dir(sent.source.join(directory)).into_iter().flatten().flatten();
        found.map(|entry| directory.join(entry.file_name())).collect()
    };
    let directories = sent.files.iter().flat_map(|path| path.ancestors().skip(1));
    let directories: BTreeSet<_> = directories.chain([Path::new("")]).collect();
    let named = directories.into_iter().flat_map(entries).filter(|path| by_name(path).is_some());
    let named = named.flat_map(|path| entries(&path).into_iter().chain([path]));
    let links = named.map(|path| sent.source.join(path)).filter(|path| path.is_symlink());
    let paths = links.chain(sent.trusted.iter().cloned());
    let paths = paths.flat_map(|path| names::trail(&path));
    paths.filter(|path| path.starts_with(&sent.source)).collect()
}

/// Only more lines at the end, none of them an exception, are sure to ignore no less.
fn may_stop_ignoring(path: &Path, old: &Option<Version>, new: &Option<Version>) -> bool {
    let name = path.file_name().unwrap_or_default();
    if !names::readings(name).into_iter().any(|name| name == ".gitignore") {
        return false;
    }
    let Some(new) = new.as_ref().filter(|new| new.kind != Kind::Link) else { return true };
    let old = old.as_ref().map_or(&[][..], |old| &old.content);
    let Some(added) = new.content.strip_prefix(old) else { return true };
    let extends_a_line = !old.is_empty() && !old.ends_with(b"\n") && !added.starts_with(b"\n");
    extends_a_line || added.contains(&b'!')
}

fn may_lead_out(sent: &Sent, path: &Path, version: &Version) -> bool {
    if version.kind != Kind::Link {
        return false;
    }
    let target = git::path(&version.content);
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    // After a name, which may be another link, `..` can lead anywhere.
    let rest: PathBuf = parts().skip(ups).collect();
    let end = names::trail(&sent.source.join(path).with_file_name(&target)).pop();
    ups > names::parents(path).len()
        || !is_plain(&rest)
        || !end.is_some_and(|end| end.strip_prefix(&sent.source).is_ok_and(is_plain))
}

fn is_plain(path: &Path) -> bool {
    path == Path::new("") || names::is_inside(path)
}
