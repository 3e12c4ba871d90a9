//! Reads `blastwall.toml`, for the client and the daemon alike.

use super::RunDescription;

pub const RUN_FILE: &str = "blastwall.toml";
pub const RUN_FILE_BYTES: usize = 1 << 20;

/// For the names that the parser's messages give to types.
const PLAIN_WORDS: [(&str, &str); 4] = [
    ("expected u16", "expected a whole number up to 65535, without quotes,"),
    ("expected u32", "expected a whole number, without quotes,"),
    ("expected u64", "expected a whole number, without quotes,"),
    ("expected a sequence", "expected a list in [brackets]"),
];

/// Names the cause and, where there is one, the line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RunFileError(String);

impl RunDescription {
    /// Checks the file's form. The daemon checks what it says.
    pub fn from_toml(bytes: &[u8]) -> Result<Self, RunFileError> {
        let refuse = |cause: &str| Err(RunFileError(cause.into()));
        if bytes.len() > RUN_FILE_BYTES {
            return refuse("it is larger than 1 MiB");
        }
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0, ..] | [0, _, 0, _, ..] = bytes {
            return refuse("it is UTF-16; save it as UTF-8");
        }
        let text = std::str::from_utf8(bytes).map_err(|error| {
            let line = line_at(bytes, error.valid_up_to());
            RunFileError(format!("line {line} is not UTF-8; save it as UTF-8"))
        })?;
        // A carriage return that stayed in a script would become part of its commands.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        toml::from_str(&text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let line = line_at(text.as_bytes(), at);
            let cause: String = error.message().trim().chars().take(500).collect();
            let cause = PLAIN_WORDS.iter().fold(cause, |cause, (from, to)| cause.replace(from, to));
            let hint = text.lines().nth(line - 1).map_or("", hint);
            RunFileError(format!("{cause} at line {line}{hint}"))
        })
    }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1
}

/// For the mistakes that are hard to see.
fn hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        ", which has curly quotes"
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        ", which has a no-break space or an invisible character"
    } else if line.trim_start().starts_with("```") {
        "; take out the lines with ```, which are Markdown's"
    } else if matches!(line.trim(), "[step]" | "[service]") {
        "; write it with double brackets"
    } else {
        ""
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "env.N = 2\n[[step]]\nrun = '''\na\nb'''\nmatrix.V = ['3.10', 4, true]\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let plain = RunDescription::from_toml(FILE.as_bytes()).unwrap();
        assert_eq!((&*plain.env["N"], &*plain.steps[0].run), ("2", "a\nb"));
        assert_eq!(plain.steps[0].matrix["V"], ["3.10", "4", "true"]);
        for saved in [format!("\u{feff}{FILE}"), FILE.replace('\n', "\r\n")] {
            assert_eq!(RunDescription::from_toml(saved.as_bytes()).unwrap(), plain);
        }
        let json = serde_json::to_string(&plain).unwrap();
        assert_eq!(serde_json::from_str::<RunDescription>(&json).unwrap(), plain);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let wide: Vec<_> = FILE.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (bytes, words) in [
            (&wide[..], ["UTF-16", "UTF-8"]),
            (b"\n# caf\xe9", ["not UTF-8", "line 2"]),
            (b"[[step]]\nrun = 'a'\nartefacts = []", ["`artefacts`", "line 3"]),
            (b"[[step]]\nrun = 'a'\nmatrix.V = [3.10]", ["quotes", "line 3"]),
            (b"memory_mib = '1024'", ["without quotes", "line 1"]),
            (b"```toml", ["Markdown", "line 1"]),
            (b"[step]\nrun = 'a'", ["double brackets", "line 1"]),
            ("template = “base”".as_bytes(), ["curly", "line 1"]),
        ] {
            let error = RunDescription::from_toml(bytes).unwrap_err().to_string();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
