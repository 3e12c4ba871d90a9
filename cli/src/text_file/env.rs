//! Env files, as dotenv and Compose write them. Nothing is expanded and nothing is taken from this
//! host, since the file may be a stranger's. No message repeats a value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::options::Pair;
use crate::secret_value::is_variable;

/// Later files override earlier ones, and the flags override them all.
pub fn merged(files: &[PathBuf], flags: &[Pair]) -> Result<BTreeMap<String, String>> {
    let mut all = BTreeMap::new();
    for path in files {
        all.extend(read(path)?);
    }
    all.extend(flags.iter().cloned());
    Ok(all)
}

pub fn read(path: &Path) -> Result<Vec<Pair>> {
    let pairs = super::read(path).and_then(|text| parse(&text));
    pairs.with_context(|| format!("cannot use the env file {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Pair>> {
    let (mut lines, mut pairs) = (text.lines().zip(1..), Vec::new());
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start_matches(is_blank);
        if !line.is_empty() && !line.starts_with('#') {
            let pair = assignment(line, lines.by_ref().map(|(line, _)| line));
            pairs.push(pair.with_context(|| format!("line {number}"))?);
        }
    }
    Ok(pairs)
}

fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}')
}

/// A quoted value may go on over `more` lines.
fn assignment<'a>(line: &'a str, more: impl Iterator<Item = &'a str>) -> Result<Pair> {
    let Some((name, written)) = line.split_once('=') else {
        bail!("it has no `=`; write NAME=VALUE, or pass on your own value with --env NAME");
    };
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] if is_variable(name) => name,
        _ => bail!("a name has only letters, digits and `_`, and does not start with a digit"),
    };
    let start = written.trim_start_matches(is_blank);
    let value = match start.chars().next() {
        Some(quote @ ('"' | '\'')) => quoted(quote, &start[1..], more)?,
        Some('“' | '”' | '„' | '‘' | '’') => {
            bail!("it has curly quotes; type straight ones (\")")
        }
        _ => {
            let comment = [" #", "\t#"].iter().filter_map(|mark| written.find(mark)).min();
            written[..comment.unwrap_or(written.len())].trim_matches(is_blank).to_owned()
        }
    };
    ensure!(!value.contains('\0'), "a value cannot hold a NUL");
    Ok((name.to_owned(), value))
}

fn quoted<'a>(quote: char, first: &'a str, more: impl Iterator<Item = &'a str>) -> Result<String> {
    let mut value = String::new();
    for line in std::iter::once(first).chain(more) {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            if c == quote {
                let rest = chars.as_str().trim_start_matches(is_blank);
                ensure!(rest.is_empty() || rest.starts_with('#'), "text follows the closing quote");
                return Ok(value);
            } else if c == '\\' && quote == '"' {
                match chars.next() {
                    Some('n') => value.push('\n'),
                    Some(c @ ('"' | '\\' | '$')) => value.push(c),
                    other => value.extend([c].into_iter().chain(other)),
                }
            } else {
                value.push(c);
            }
        }
        value.push('\n');
    }
    bail!("its quote is never closed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_out_as_they_were_meant() {
        for (text, value) in [
            ("A=b", "b"),
            ("# note\n\n  export A = b c  # why\n", "b c"),
            ("A=#b#c=d", "#b#c=d"),
            ("A= # nothing", ""),
            ("A=$HOME", "$HOME"),
            (r#"A=" b # \"c\"\n\d" # why"#, " b # \"c\"\n\\d"),
            ("A='b\\n\n# c'", "b\\n\n# c"),
        ] {
            assert_eq!(parse(text).unwrap(), [("A".to_owned(), value.to_owned())], "{text}");
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_not_its_value() {
        for line in ["hunter2", "A: hunter2", "A B=hunter2", "A='hunter2", "A=''hunter2", "A=“x”"]
        {
            let error = format!("{:#}", parse(&format!("B='1\n2'\n{line}")).unwrap_err());
            assert!(error.starts_with("line 3: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
