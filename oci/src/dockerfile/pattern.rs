//! Docker's wildcards: `*`, `?` and `[a-z]`, with `\` before a character that means itself.

use std::path::Path;

use globset::{Glob, GlobBuilder, GlobSet};

use crate::error::quote;

const MAX_PATTERN_BYTES: usize = 1024;

pub struct Wildcard(GlobSet);

impl Wildcard {
    pub fn occurs_in(text: &str) -> bool {
        text.contains(['*', '?', '['])
    }

    /// For one component of a path.
    pub fn for_name(pattern: &str) -> Result<Self, String> {
        let set = GlobSet::builder().add(glob(pattern, true)?).build();
        set.map(Self).map_err(|_| format!("the pattern {} is too complex", quote(pattern)))
    }

    /// Here a slash is like any other character.
    pub(super) fn for_text(pattern: &str) -> Result<Self, String> {
        let set = GlobSet::builder().add(glob(pattern, false)?).build();
        set.map(Self).map_err(|_| format!("the pattern {} is too complex", quote(pattern)))
    }

    pub fn matches(&self, text: impl AsRef<Path>) -> bool {
        self.0.is_match(text)
    }
}

pub(super) fn glob(pattern: &str, keeps_to_components: bool) -> Result<Glob, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    // The library takes braces for alternatives, which Docker does not have.
    let (mut plain, mut escaped, mut in_class) = (String::new(), false, false);
    for character in pattern.chars() {
        match character {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = true,
            '[' | ']' => in_class = character == '[',
            '{' | '}' if !in_class => plain.push('\\'),
            _ => {}
        }
        plain.push(character);
    }
    let glob = GlobBuilder::new(&plain)
        .literal_separator(keeps_to_components)
        .backslash_escape(true)
        .build();
    glob.map_err(|error| format!("the pattern {} is malformed: {}", quote(pattern), error.kind()))
}

/// The components of a path, with `.` and `..` applied. It cannot climb above its start.
pub(super) fn components(path: &str) -> Vec<&str> {
    let mut kept = Vec::new();
    for component in path.split('/') {
        match component {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(component),
        }
    }
    kept
}
