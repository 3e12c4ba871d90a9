//! `.dockerignore`. Unlike Git's patterns, each starts at the top of the context, and an exception
//! can bring back a file from inside an ignored directory.

use std::path::Path;

use globset::GlobSet;

use super::pattern::{Wildcard, components, glob};
use super::{Invalid, lines};

const MAX_PATTERNS: usize = 4096;

#[derive(Default)]
pub struct Ignore {
    globs: GlobSet,
    rules: Vec<Rule>,
}

struct Rule {
    is_exception: bool,
    components: Vec<String>,
}

impl Ignore {
    pub const FILE: &str = ".dockerignore";

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let (mut globs, mut rules) = (GlobSet::builder(), Vec::new());
        for (number, line) in (1..).zip(lines::plain(text)?.lines()) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            if rules.len() == MAX_PATTERNS {
                return Err(Invalid::at(number, format!("there are over {MAX_PATTERNS} patterns")));
            }
            let exception = line.trim().strip_prefix('!');
            if exception == Some("") {
                return Err(Invalid::at(number, "`!` is not followed by a pattern"));
            }
            let parts = components(exception.unwrap_or(line).trim()).into_iter().flat_map(spread);
            let rule = Rule { is_exception: exception.is_some(), components: parts.collect() };
            if !rule.components.is_empty() {
                let glob = glob(&rule.components.join("/"), true);
                globs.add(glob.map_err(|problem| Invalid::at(number, problem))?);
                rules.push(rule);
            }
        }
        let globs = globs.build().map_err(|_| Invalid::whole("its patterns are too complex"))?;
        Ok(Self { globs, rules })
    }

    /// `path` is relative to the context. The last rule that matches it, or a parent, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let levels = path.ancestors().filter(|level| !level.as_os_str().is_empty());
        let last = levels.flat_map(|level| self.globs.matches(level)).max();
        last.is_some_and(|index| !self.rules[index].is_exception)
    }

    /// Whether an exception might match something inside an excluded directory.
    pub fn may_except_below(&self, directory: &Path) -> bool {
        self.rules.iter().filter(|rule| rule.is_exception).any(|rule| {
            let mut patterns = rule.components.iter();
            for name in directory {
                match patterns.next() {
                    Some(pattern) if pattern == "**" => return true,
                    Some(pattern) if Wildcard::occurs_in(pattern) || pattern.contains('\\') => {}
                    Some(pattern) if name == pattern.as_str() => {}
                    _ => return false,
                }
            }
            patterns.next().is_some()
        })
    }
}

/// In Docker `**.log` matches at any depth. The library wants `**` to stand alone.
fn spread(component: &str) -> Vec<String> {
    match component.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => vec!["**".into(), format!("*{rest}")],
        _ => vec![component.into()],
    }
}
