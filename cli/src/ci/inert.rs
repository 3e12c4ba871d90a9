//! Makes a stranger's text safe to show on a terminal and in a CI service's log.
//!
//! A service obeys commands that it finds in a job's output. Each is broken here by a backslash, so
//! that the reader still sees what was tried.

use crate::console;

/// Found anywhere in a line, by GitHub (the first), Azure, TeamCity and GitLab.
const MARKERS: [&str; 5] = ["##[", "##vso[", "##teamcity[", "section_start:", "section_end:"];
const RESET: &str = "\x1b[0m";

/// For a line that has no control characters.
pub fn defuse(line: &str) -> String {
    let (mut safe, mut seen) = (String::with_capacity(line.len()), String::new());
    for c in line.chars() {
        // .NET compares by culture, which skips characters such as U+200B.
        if c.is_ascii() && !(seen.is_empty() && c.is_whitespace()) {
            seen.push(c.to_ascii_lowercase());
            if seen == "::" || MARKERS.iter().any(|marker| seen.ends_with(marker)) {
                safe.push('\\');
            }
        }
        safe.push(c);
    }
    safe
}

/// One line of a command's output, without its ending. Sequences that move the cursor are left out,
/// and other controls are spelled out.
pub fn output(bytes: &[u8], keep_colours: bool) -> String {
    let text = String::from_utf8_lossy(bytes);
    let (mut plain, mut coloured) = (String::new(), String::new());
    for (index, piece) in text.split("\x1b[").enumerate() {
        let after = piece.trim_start_matches(|c| matches!(c, ' '..='?'));
        let visible = match after.strip_prefix(|c| matches!(c, '@'..='~')) {
            _ if index == 0 => spelled(piece),
            Some(rest) => {
                let parameters = &piece[..piece.len() - after.len()];
                if after.starts_with('m') && is_colour(parameters) {
                    coloured.extend(["\x1b[", parameters, "m"]);
                }
                spelled(rest)
            }
            None => spelled(&format!("\x1b[{piece}")),
        };
        plain.push_str(&visible);
        coloured.push_str(&visible);
    }
    let safe = defuse(&plain);
    if keep_colours && safe == plain && coloured != plain { coloured + RESET } else { safe }
}

fn spelled(text: &str) -> String {
    text.split('\t').map(console::escape).collect::<Vec<_>>().join("\t")
}

/// Colours and weights, but neither blinking nor hidden text.
fn is_colour(parameters: &str) -> bool {
    let number = |text: &str| if text.is_empty() { Ok(0) } else { text.parse::<u8>() };
    let numbers: Result<Vec<_>, _> = parameters.split(';').map(number).collect();
    let digits_only = parameters.bytes().all(|byte| byte.is_ascii_digit() || byte == b';');
    let Some(numbers) = numbers.ok().filter(|_| digits_only) else { return false };
    let mut rest = &numbers[..];
    loop {
        rest = match rest {
            [] => return true,
            [38 | 48, 5, _, rest @ ..] | [38 | 48, 2, _, _, _, rest @ ..] => rest,
            [0..=4 | 22..=24 | 30..=37 | 39..=47 | 49 | 90..=97 | 100..=107, rest @ ..] => rest,
            _ => return false,
        };
    }
}

/// The same JSON value. GitHub would find `##[` even inside a string.
pub fn json(serialized: &str) -> String {
    let (mut safe, mut after_mark) = (String::with_capacity(serialized.len()), false);
    for c in serialized.chars() {
        if c == '#' && after_mark {
            safe.push_str(r"\u0023")
        } else {
            safe.push(c)
        }
        after_mark = c == '#' || after_mark && !c.is_ascii();
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workflow_commands_are_broken() {
        for (line, shown) in [
            ("::set-output name=a::b", r":\:set-output name=a::b"),
            (" \t\u{a0}::stop-commands::x", " \t\u{a0}:\\:stop-commands::x"),
            ("a ##[error]b ###[x]", r"a ##\[error]b ###\[x]"),
            ("#\u{200b}#[error]", "#\u{200b}#\\[error]"),
            ("#\x1b[31m#\x1b[K[error]", r"##\[error]"),
            ("##VSO[task.setvariable]", r"##VSO\[task.setvariable]"),
            ("##teamcity[buildStatus]", r"##teamcity\[buildStatus]"),
            ("\x1b[0Ksection_start:1:a", r"section_start\:1:a"),
        ] {
            assert_eq!(output(line.as_bytes(), true), shown);
            assert_eq!(defuse(shown), shown);
        }
    }

    #[test]
    fn ordinary_text_is_kept() {
        for line in ["", "test_a.py::test_b\tPASSED", "#[test] ## é [x]", "a: :b"] {
            assert_eq!(output(line.as_bytes(), true), line);
        }
    }

    #[test]
    fn only_colours_reach_a_terminal() {
        let red = b"\x1b[1;31mred\x1b[38;5;8m";
        assert_eq!(output(red, true), "\x1b[1;31mred\x1b[38;5;8m\x1b[0m");
        assert_eq!(output(red, false), "red");
        for (bytes, shown) in [
            (&b"\x1b[2J\x1b[8ma\x1b[>4;2m\x1b[6n"[..], "a"),
            (b"\x1b]52;c;eA==\x07", r"\u{1b}]52;c;eA==\u{7}"),
            (b"\x1b\x1b[mc\x1b[1", "\\u{1b}\x1b[mc\\u{1b}[1\x1b[0m"),
            (b"\xc2\x9b2J\x9b\x08", "\\u{9b}2J\u{fffd}\\u{8}"),
        ] {
            assert_eq!(output(bytes, true), shown);
        }
    }

    #[test]
    fn json_keeps_its_value() {
        let value = "###[error] \\##[a] #\u{200b}#[b] #c";
        let text = json(&serde_json::to_string(value).unwrap());
        assert_eq!(defuse(&text), text);
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), value);
    }
}
