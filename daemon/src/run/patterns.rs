//! The paths and globs of `artifacts` and `cache.inputs`. One that matches a directory covers all
//! that is in it.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::limits;
use crate::sandbox::{Error, Result, check, excerpt};

pub struct Patterns {
    given: Vec<String>,
    /// Two for each that was given: itself, and what is under it.
    whole: GlobSet,
    /// The directories on the way to a match.
    leading: GlobSet,
}

impl Patterns {
    pub fn new(field: &str, patterns: &[String]) -> Result<Self> {
        let most = limits::RUN_PATTERNS;
        check::require(patterns.len() <= most, || {
            format!("`{field}` has more than {most} entries")
        })?;
        let mistake = |error: globset::Error| Error::Invalid(format!("`{field}`: {error}"));
        let glob = |text: &str| GlobBuilder::new(text).literal_separator(true).build();
        let (mut whole, mut leading) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            let pattern = within_tree(field, pattern)?;
            let pattern = if pattern.is_empty() { "**" } else { &pattern };
            whole.add(glob(pattern).map_err(mistake)?);
            whole.add(glob(&format!("{pattern}/**")).map_err(mistake)?);
            for (slash, _) in pattern.match_indices('/') {
                // Only a slash inside braces or brackets leaves a start that is no glob.
                leading.add(glob(&pattern[..slash]).or_else(|_| glob("**")).map_err(mistake)?);
            }
        }
        let (whole, leading) = (whole.build().map_err(mistake)?, leading.build().map_err(mistake)?);
        Ok(Self { given: patterns.to_vec(), whole, leading })
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.whole.is_match(path)
    }

    pub fn leads_through(&self, directory: &Path) -> bool {
        self.covers(directory) || self.leading.is_match(directory)
    }

    /// The patterns that cover none of these paths.
    pub fn unmatched<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Vec<String> {
        let mut left: Vec<_> = self.given.iter().map(Some).collect();
        paths.flat_map(|path| self.whole.matches(path)).for_each(|glob| left[glob / 2] = None);
        left.into_iter().flatten().cloned().collect()
    }
}

/// The path without `.` parts and spare slashes, which for the tree itself leaves nothing.
pub fn within_tree(field: &str, path: &str) -> Result<String> {
    let path = path.trim();
    check::not_empty(field, path.as_bytes(), limits::RUN_TEXT_BYTES)?;
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let refuse = |why: &str| Err(Error::Invalid(format!("`{field}`: \"{}\" {why}", excerpt(path))));
    if path.starts_with('/') || path.starts_with("~/") || parts.contains(&"..") {
        refuse("is outside the source tree; give a path from its top")
    } else if path.starts_with('!') {
        refuse("starts with `!`, but nothing can be excluded")
    } else if path.contains('\\') {
        refuse("holds a backslash; separate directories with `/`")
    } else {
        Ok(parts.join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(list: &[&str]) -> Result<Patterns> {
        Patterns::new("artifacts", &list.iter().map(|&text| text.into()).collect::<Vec<_>>())
    }

    #[test]
    fn a_search_enters_only_directories_that_can_hold_a_match() {
        let set = patterns(&["./dist/", "*.xml", "a/*/logs/**/*.log", "absent"]).unwrap();
        let covered = ["dist", "dist/x/y", "r.xml", "a/b/logs/1.log", "a/b/logs/c/d/1.log"];
        assert!(covered.iter().all(|path| set.covers(Path::new(path))));
        assert!(!["x/r.xml", "distant", "a/b"].iter().any(|path| set.covers(Path::new(path))));
        let entered = |path: &&str| set.leads_through(Path::new(path));
        assert!(["a", "a/b", "a/b/logs", "a/b/logs/c/d", "dist/x"].iter().all(entered));
        assert!(!["node_modules", "a/b/src"].iter().any(entered));
        assert_eq!(set.unmatched(covered.iter().map(Path::new)), ["absent"]);
        assert!(patterns(&["."]).unwrap().covers(Path::new("a/b")));
        assert!(patterns(&["{a/b,c}"]).unwrap().leads_through(Path::new("a")));
    }

    #[test]
    fn a_pattern_that_cannot_mean_what_it_says_is_refused() {
        for pattern in ["", "/etc/passwd", "a/../../b", "~/.ssh", "!a", "a\\b", "[a"] {
            assert!(patterns(&[pattern]).is_err(), "{pattern}");
        }
    }
}
