//! Cuts a Dockerfile into instructions: continuations joined, comments dropped, here-documents
//! set apart. The parser library does not find a here-document in the middle of a command.

use super::Invalid;
use super::expand::split_words;
use crate::error::{printable, quote};

pub const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 1000;

pub(super) struct Line {
    /// Where it starts, counted from 1.
    pub number: usize,
    pub text: String,
    pub documents: Vec<Document>,
}

#[derive(Clone, Debug)]
pub(super) struct Document {
    pub name: String,
    /// The name was not quoted.
    pub expands: bool,
    /// Without the leading tabs, after `<<-`.
    pub body: String,
    /// As it was written, with its last line.
    pub raw: String,
}

/// The text of a Dockerfile or an ignore file.
pub fn decode(bytes: Vec<u8>) -> Result<String, Invalid> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0, ..] | [0, _, 0, _, ..] = bytes[..] {
        return Err(Invalid::whole("it is UTF-16; save it as UTF-8"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        Invalid::at(line, "it is not UTF-8; save it as UTF-8")
    })
}

/// Without a byte order mark, and with `\n` between lines.
pub(super) fn plain(text: &str) -> Result<String, Invalid> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Invalid::whole("it is larger than 1 MiB"));
    }
    if text.contains('\0') {
        return Err(Invalid::whole("it holds a NUL byte; if it is UTF-16, save it as UTF-8"));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The character that the `escape` directive chooses.
pub(super) fn escape_of(text: &str) -> Result<char, Invalid> {
    let comments = text.split_inclusive('\n').take_while(|line| line.starts_with('#'));
    let head = comments.collect::<String>() + "\nFROM scratch";
    let parsed = parse_dockerfile::parse(&head)
        .map_err(|error| Invalid::at(error.line(), printable(format!("{error:#}"))))?;
    Ok(parsed.parser_directives.escape.map_or('\\', |escape| escape.value.value))
}

pub(super) fn split(text: &str, escape: char) -> Result<Vec<Line>, Invalid> {
    let is_code = |line: &str| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let mut rest = (1..).zip(text.lines());
    let mut lines = Vec::new();
    while let Some((number, first)) = rest.find(|(_, line)| is_code(line)) {
        if lines.len() == MAX_INSTRUCTIONS {
            return Err(Invalid::at(
                number,
                format!("there are over {MAX_INSTRUCTIONS} instructions"),
            ));
        }
        let (mut text, mut piece) = (String::new(), first.trim_start());
        while let Some(start) = continued(piece, escape) {
            text.push_str(start);
            piece = rest.find(|(_, line)| is_code(line)).map_or("", |(_, line)| line);
        }
        text.push_str(piece);
        let mut line = Line { number, text: text.trim_end().to_owned(), documents: Vec::new() };
        for (name, expands, strips_tabs) in line.openings() {
            let document = read_document(&mut rest, &name, expands, strips_tabs);
            let open =
                || Invalid::at(number, format!("no line ends the document {}", quote(&name)));
            line.documents.push(document.ok_or_else(open)?);
        }
        lines.push(line);
    }
    Ok(lines)
}

/// What precedes the escape, if the line goes on in the next.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

fn read_document<'a>(
    rest: &mut impl Iterator<Item = (usize, &'a str)>,
    name: &str,
    expands: bool,
    strips_tabs: bool,
) -> Option<Document> {
    let (mut body, mut raw) = (String::new(), String::new());
    loop {
        let (_, written) = rest.next()?;
        let line = if strips_tabs { written.trim_start_matches('\t') } else { written };
        if line.trim_end() == name {
            return Some(Document { name: name.into(), expands, body, raw: raw + name + "\n" });
        }
        body.extend([line, "\n"]);
        raw.extend([written, "\n"]);
    }
}

impl Line {
    /// In capitals.
    pub fn keyword(&self) -> String {
        self.text.split_whitespace().next().unwrap_or_default().to_uppercase()
    }

    /// All after the keyword.
    pub fn arguments(&self) -> &str {
        self.text.split_once(char::is_whitespace).map_or("", |(_, rest)| rest.trim_start())
    }

    /// For each `<<NAME`: the name, whether it is unquoted, and whether it is `<<-NAME`.
    fn openings(&self) -> Vec<(String, bool, bool)> {
        let is_list = serde_json::from_str::<Vec<String>>(self.arguments()).is_ok();
        if is_list || !["RUN", "COPY", "ADD"].contains(&self.keyword().as_str()) {
            return Vec::new();
        }
        let opening = |word: &str| {
            let rest = word.trim_start_matches(|digit: char| digit.is_ascii_digit());
            let rest = rest.strip_prefix("<<").filter(|rest| !rest.contains('<'))?;
            let written = rest.strip_prefix('-').unwrap_or(rest);
            let name = written.replace(['"', '\'', '\\'], "");
            let expands = name == written;
            (!name.is_empty()).then(|| (name, expands, rest.starts_with('-')))
        };
        split_words(self.arguments(), '\\').into_iter().filter_map(opening).collect()
    }
}
