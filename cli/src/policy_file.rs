//! Policy files, and the reading of any TOML file that a person wrote.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use blastwall_protocol::rest::Policy;
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<Policy> {
    let policy = read_text(path).and_then(|text| parse(&text));
    policy.with_context(|| format!("cannot use the policy file {}", path.display()))
}

/// The content decides the format, since a pipe has no extension. No TOML starts with a brace.
fn parse(text: &str) -> Result<Policy> {
    // A failed export leaves an empty file, whose `deny` rules would be missed in silence.
    ensure!(!text.trim().is_empty(), "it is empty; for a policy with no rules, write `[egress]`");
    if text.trim_start().starts_with('{') {
        return Ok(serde_json::from_str(text)?);
    }
    toml(text).context("it does not start with `{`, so it was read as TOML")
}

/// The file's text, without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    let text = String::from_utf8(bytes).map_err(|_| anyhow!("it is not saved as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// An error names the line but does not quote it, since it may hold a key.
pub fn toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("{} at line {}", error.message().trim(), before.matches('\n').count() + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_are_read_as_editors_save_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["[egress]\r\nallow = ['a.test']\r\n", r#"{"egress": {"allow": ["a.test"]}}"#] {
            std::fs::write(&file, format!("\u{feff}{text}")).unwrap();
            assert_eq!(read(file.path()).unwrap().egress.allow, ["a.test".into()]);
        }
    }

    #[test]
    fn an_empty_file_is_not_taken_for_a_policy() {
        assert!(parse(" \r\n").unwrap_err().to_string().contains("empty"));
        assert!(parse("[egress]").unwrap().egress.allow.is_empty());
    }

    #[test]
    fn errors_name_the_key_and_the_line() {
        for text in ["[egress]\n\nalow = []", "{\"egress\":\n{\n\"alow\": []}}"] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains("alow") && error.contains("line 3"), "{error}");
        }
    }
}
