//! Policy files. Each value's line is kept, so that a mistake which only the daemon can find is
//! reported with its line too.

mod tree;
mod write;

pub use write::{quoted, to_toml};

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use blastwall_protocol::rest::Policy;

use crate::client::ApiError;
use crate::failure::hinted;
use crate::text_file;
use tree::{Lines, Mistake};

pub struct PolicyFile {
    pub policy: Policy,
    pub path: PathBuf,
    lines: Lines,
}

/// Where a command's FILE or NAME argument says that a policy is.
pub enum Source {
    File(Box<PolicyFile>),
    Stored(String),
}

impl Source {
    pub fn of(given: &Path) -> Result<Self> {
        let is_file = given == Path::new("-") || given.exists() && !given.is_dir();
        match given.to_str() {
            Some(name) if is_bare(given) && !is_file => Ok(Self::Stored(name.trim().to_owned())),
            _ => PolicyFile::read(given).map(Box::new).map(Self::File),
        }
    }

    pub fn file(&self) -> Option<&PolicyFile> {
        match self {
            Self::File(file) => Some(file),
            Self::Stored(_) => None,
        }
    }
}

/// It has neither a slash nor an extension, and so reads as a name more than as a file.
pub fn is_bare(path: &Path) -> bool {
    !path.as_os_str().as_encoded_bytes().iter().any(|byte| b"/.".contains(byte))
}

impl PolicyFile {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self> {
        let text = if path == Path::new("-") {
            text_file::read_from(std::io::stdin())
        } else {
            text_file::read(path)
        };
        let parsed = text.and_then(|text| parse(&text));
        let (policy, lines) = parsed.with_context(|| unusable(path))?;
        Ok(Self { policy, path: path.to_owned(), lines })
    }

    /// The line of a field such as `egress.allow[2]`. One that a flag added has none.
    pub fn line(&self, field: &str) -> Option<usize> {
        line_of(&self.lines, field)
    }

    /// Adds the file and the line to the daemon's refusal of one of its fields.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let field = error.downcast_ref().and_then(ApiError::field);
        match field.and_then(|field| self.line(field)) {
            Some(line) => error.context(format!("{}: line {line}", unusable(&self.path))),
            None => error,
        }
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use the policy file {}", path.display())
}

/// A part of a rule that is not written out is on that rule's line.
fn line_of(lines: &Lines, mut field: &str) -> Option<usize> {
    loop {
        if let Some(&line) = lines.get(field) {
            return Some(line);
        }
        field = Some(&field[..field.rfind(['.', '['])?]).filter(|rule| rule.contains('['))?;
    }
}

/// The content decides the format, since a pipe has no extension. No TOML starts with a brace.
fn parse(text: &str) -> Result<(Policy, Lines)> {
    // A failed export leaves an empty file, whose `deny` rules would be missed in silence.
    let has_content = text.lines().map(str::trim).any(|l| !l.is_empty() && !l.starts_with('#'));
    ensure!(has_content, "it is empty; for a policy with no rules, write `[egress]`");
    let is_json = text.trim_start().starts_with('{');
    let tree = if is_json { tree::of_json(text) } else { tree::of_toml(text) };
    let (value, lines) = tree.map_err(|mistake| explain(mistake, text, is_json))?;
    let policy = serde_path_to_error::deserialize(value).map_err(|error| {
        let field = error.path().to_string();
        let line = line_of(&lines, &field).unwrap_or(1);
        let cause = error.inner().to_string().replace("a sequence", "a list, in [brackets]");
        anyhow!("line {line}: {field}: {}", cause.replace("unknown variant", "unknown value"))
    })?;
    Ok((policy, lines))
}

/// The parsers' own words do not help with characters that look right, or with the wrong format.
fn explain(Mistake { line, cause }: Mistake, text: &str, is_json: bool) -> anyhow::Error {
    let written = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let is_odd_space = |c: char| {
        !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
    };
    let hint = if written.contains(['“', '”', '„', '‘', '’', '«', '»']) {
        "that line has curly quotes; type straight ones (\") in their place".to_owned()
    } else if let Some(odd) = written.chars().find(|&c| is_odd_space(c)) {
        format!("that line has the invisible character U+{:04X}; type it again", u32::from(odd))
    } else if written.trim_start().starts_with("```") {
        "take out the lines with ```, which are Markdown's".to_owned()
    } else if written.trim_start().starts_with("//") {
        "JSON has no comments, and TOML's start with `#`".to_owned()
    } else if is_json {
        "the file was read as JSON, which has no comments and no comma after a last item".into()
    } else {
        "the file does not start with `{`, so it was read as TOML".to_owned()
    };
    hinted(format!("line {line}: {cause}"), hint)
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::Action;

    use super::*;

    const TOML: &str = "[egress]\nallow = [\n  'a.test',\n  { host = 'b.test' },\n]\n\n\
                        [[egress.ask]]\nhost = 'c.test'\nmethods = ['GET']\n[secrets]\nTOKEN = 'T'";
    const JSON: &str = "{\"egress\": {\n\"allow\": [\n\"a.test\",\n{\"host\": \"b.test\"}\n],\n\
                        \"ask\": [\n{\n\"host\": \"c.test\",\n\"methods\": [\"GET\"]}]},\n\
                        \"secrets\": {\n\"TOKEN\": \"T\"}}";

    #[test]
    fn both_formats_are_read_as_editors_save_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, ending) in [(TOML, "\r\n"), (TOML, "\r"), (JSON, "\r\n")] {
            std::fs::write(&file, format!("\u{feff}{}", text.replace('\n', ending))).unwrap();
            assert_eq!(PolicyFile::read(file.path()).unwrap().policy, parse(TOML).unwrap().0);
        }
    }

    #[test]
    fn each_field_knows_its_line() {
        for text in [TOML, JSON] {
            let (_, lines) = parse(text).unwrap();
            for (field, line) in [
                ("egress.allow[0]", Some(3)),
                ("egress.allow[1].paths[0]", Some(4)),
                ("egress.ask[0]", Some(7)),
                ("egress.ask[0].methods[0]", Some(9)),
                ("secrets.TOKEN", Some(11)),
                ("egress.allow[2]", None),
                ("secrets.OTHER", None),
            ] {
                assert_eq!(line_of(&lines, field), line, "{field} in {text}");
            }
        }
    }

    #[test]
    fn case_matters_only_in_what_is_the_users_own() {
        let text = "[Commands]\nDefault = ' Deny'\nALLOW = ['Make *']\n[secrets]\nDefault = 'Key'";
        let (policy, _) = parse(text).unwrap();
        assert_eq!(policy.commands.default, Action::Deny);
        assert_eq!(policy.commands.allow, ["Make *"]);
        assert_eq!(policy.secrets["Default"], "Key");
    }

    #[test]
    fn an_empty_file_is_not_taken_for_a_policy() {
        for text in ["", " \n", "# [egress]\n"] {
            assert!(parse(text).unwrap_err().to_string().contains("empty"));
        }
        assert_eq!(parse("[egress]").unwrap().0, Policy::default());
    }

    #[test]
    fn errors_name_the_cause_and_the_line() {
        for (text, cause) in [
            ("[egress]\n\nalow = []", "alow"),
            ("{\"egress\":\n{\n\"alow\": []}}", "alow"),
            ("[egress]\nallow = [\n{ host = 'a', metods = [] }]", "metods"),
            ("[egress]\nallow = [\n{ paths = [] }]", "missing field `host`"),
            ("[egress]\n\nallow = 'a.test'", "a list"),
            ("[egress]\n\ndefault = 'alow'", "unknown value `alow`"),
            ("\n\negress = []", "table"),
            ("[egress]\ndeny = ['a']\nDeny = []", "twice"),
            ("{\"egress\": {\n\"deny\": [\"a\"],\n\"deny\": []}}", "twice"),
            ("{\"egress\": {\n\n\"deny\": [\"a\",]}}", "trailing comma"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause) && error.starts_with("line 3: "), "{error}");
        }
    }
}
