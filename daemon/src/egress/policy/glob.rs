//! The syntax of path patterns, and their two translations for the automaton.

use super::automaton::{
    Automaton, Budget, DEEP, EMPTY, END, REST, RESUME, Reach, SLASH, STAR, START, State, Symbol,
    Text, Token, UNKNOWN,
};
use super::path::{Path, decode};
use super::reading::{self, Width};
use super::rule::{Fault, MAX_RULE_BYTES, trim};

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    /// `**`
    Any,
    /// The decoded text around its stars.
    Parts(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Glob(Vec<Segment>);

impl Glob {
    pub fn parse(text: &str) -> Result<Glob, Fault> {
        let text = trim(text);
        if text.len() > MAX_RULE_BYTES {
            return Err(Fault::new(format!("a path has at most {MAX_RULE_BYTES} bytes")));
        }
        let Some(rest) = text.strip_prefix('/') else {
            return Err(match text.split_once("://") {
                Some((_, rest)) => {
                    let path = rest.find('/').map_or("/**", |slash| &rest[slash..]);
                    Fault::new("it is a URL, not a path")
                        .hint(format!("write {path:?}, and put the host in `host`"))
                }
                None if text.starts_with('*') || text.is_empty() => {
                    Fault::new("a path starts with a slash")
                        .hint("`/**` is every path, and `/**/*.zip` every path with that ending")
                }
                None => Fault::new("a path starts with a slash")
                    .hint(format!("write {:?}", format!("/{text}"))),
            });
        };
        if let Some((before, _)) = text.split_once(['?', '#']) {
            return Err(Fault::new("rules do not look at a query or a fragment")
                .hint(format!("write {before:?}; the only wildcards are `*` and `**`")));
        }
        Path::normalise(text).map_err(Fault::new)?;
        if text.contains("//") {
            return Err(Fault::new("it has a doubled slash, which requests lose"));
        }
        let mut segments = rest.split('/').map(Segment::parse).collect::<Result<Vec<_>, _>>()?;
        segments.dedup_by(|a, b| *a == Segment::Any && *b == Segment::Any);
        Ok(Glob(segments))
    }

    /// A pattern that matches just this segment of a path.
    pub fn escape(segment: &str) -> String {
        let escaped = segment.replace('*', "%2A").replace('{', "%7B");
        escaped.strip_prefix(':').map(|rest| format!("%3A{rest}")).unwrap_or(escaped)
    }

    /// As the name of a repository: with no `.git` and no trailing slash.
    pub fn of_repository(&self) -> Glob {
        let mut segments = self.0.clone();
        segments.retain(|segment| !matches!(segment, Segment::Parts(parts) if parts == &[""]));
        for segment in &mut segments {
            if let Segment::Parts(parts) = segment
                && parts != &[".git"]
                && let Some(last) = parts.last_mut()
            {
                last.truncate(last.strip_suffix(".git").unwrap_or(last).len());
            }
        }
        Glob(segments)
    }

    /// With all that is below it.
    pub fn and_below(mut self) -> Glob {
        if self.0.last() != Some(&Segment::Any) {
            self.0.push(Segment::Any);
        }
        self
    }

    /// From `START` to `END`.
    pub fn tokens(&self, width: Width) -> Vec<Token> {
        let mut tokens = vec![START];
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                Segment::Any if position + 1 == self.0.len() => tokens.push(REST),
                Segment::Any if tokens.last() == Some(&RESUME) => {}
                Segment::Any => tokens.extend([DEEP, RESUME]),
                Segment::Parts(parts) if width == Width::Wide => push_wide(parts, &mut tokens),
                Segment::Parts(parts) if parts == &[""] => tokens.extend([EMPTY, SLASH]),
                Segment::Parts(parts) => {
                    let parts = parts.iter().map(|part| part.bytes().map(Token::from).collect());
                    tokens.extend(parts.collect::<Vec<Vec<_>>>().join(&STAR));
                    tokens.push(SLASH);
                }
            }
        }
        tokens.push(END);
        tokens
    }

    /// A text that a narrow pattern matches only if it matches all that this one does.
    fn as_text(&self) -> Text {
        let unknown = |reach| Symbol { token: UNKNOWN, reach };
        let symbol = |token| match token {
            START | END => None,
            STAR => Some(unknown(Reach::Star)),
            DEEP => Some(unknown(Reach::Deep)),
            REST => Some(unknown(Reach::Rest)),
            SLASH | RESUME => Some(reading::SEGMENT_END),
            EMPTY => Some(Symbol { token, reach: Reach::Deep }),
            byte => Some(reading::narrow_symbol(byte as u8)),
        };
        let symbols = self.tokens(Width::Narrow).into_iter().filter_map(symbol).collect();
        Text { symbols, ..Text::default() }
    }
}

fn push_wide(parts: &[String], tokens: &mut Vec<Token>) {
    let token = |byte| if byte == b'/' || byte == b'\\' { SLASH } else { Token::from(byte) };
    let parts = parts.iter().map(|part| reading::fold(part).bytes().map(token).collect());
    for token in parts.collect::<Vec<Vec<_>>>().join(&STAR).into_iter().chain([SLASH]) {
        if token != SLASH || !matches!(tokens.last(), Some(&(START | SLASH | RESUME))) {
            tokens.push(token);
        }
    }
}

impl Segment {
    fn parse(text: &str) -> Result<Segment, Fault> {
        if text == "**" {
            Ok(Segment::Any)
        } else if text.contains("**") {
            Err(Fault::new("`**` stands alone between slashes")
                .hint("write `/a/**` for all below `/a`, or `/a*` within one segment"))
        } else if text.contains('{') || text.starts_with(':') {
            Err(Fault::new("it has a named parameter or a choice in braces")
                .hint("write `*` for any segment, or `%7B` and `%3A` for `{` and `:` themselves"))
        } else if matches!(decode(text).as_str(), "." | "..") {
            Err(Fault::new("it has a `.` or `..` segment, which requests lose"))
        } else {
            Ok(Segment::Parts(text.split('*').map(decode).collect()))
        }
    }
}

/// Some patterns that are matched together.
#[derive(Clone, Debug)]
pub struct Globs {
    automaton: std::sync::Arc<Automaton>,
    root: State,
}

impl Globs {
    pub fn new(globs: &[Glob], width: Width) -> Globs {
        let mut automaton = Automaton::default();
        let root = automaton.add_root(0);
        for glob in globs {
            automaton.insert(root, &glob.tokens(width), 0);
        }
        Globs { automaton: automaton.into(), root }
    }

    pub fn matches(&self, text: &Text, budget: &Budget) -> bool {
        let start = self.automaton.mark(&[self.root], START, budget);
        !self.automaton.path(start, text, budget).is_empty()
    }

    /// Whether one of these narrow patterns matches all that `glob` does.
    pub fn contain(&self, glob: &Glob, budget: &Budget) -> bool {
        self.matches(&glob.as_text(), budget)
    }
}
