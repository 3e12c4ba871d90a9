//! Request paths in the one form that is both judged and forwarded.
//!
//! What all servers read alike is rewritten, and what could hide a step upwards is refused. The
//! spellings that remain open to several readings are dealt with in `reading`.

use std::fmt;

use percent_encoding::percent_decode_str;

pub const MAX_PATH_BYTES: usize = 8192;
/// How often a path may be percent-encoded. Each proxy before a server may decode it once.
const MAX_DECODINGS: usize = 3;
/// Some server or other ignores what follows each of these.
pub(super) const DELIMITERS: [char; 3] = [';', '?', '#'];

/// ASCII that starts with a slash, and has no dot segment, doubled slash or needless escape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Path(String);

impl Path {
    /// `raw` is a request's target without its query.
    pub fn normalise(raw: &str) -> Result<Path, &'static str> {
        const TOO_LONG: &str = "the path is longer than 8192 bytes";
        if raw.len() > MAX_PATH_BYTES {
            return Err(TOO_LONG);
        }
        let rest = raw.strip_prefix('/').ok_or("the path does not start with a slash")?;
        let mut text = String::with_capacity(raw.len());
        let mut names_directory = false;
        for segment in tidy_escapes(rest)?.split('/') {
            names_directory = matches!(segment, "" | "." | "..");
            if segment == ".." {
                text.truncate(text.rfind('/').unwrap_or(0));
            } else if !names_directory {
                text.extend(["/", segment]);
            }
        }
        if names_directory {
            text.push('/');
        }
        if text.len() > MAX_PATH_BYTES {
            return Err(TOO_LONG);
        }
        if text.contains(['%', ';']) {
            text.split('/').try_for_each(check_hidden)?;
        }
        Ok(Path(text))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Still encoded. After a trailing slash comes an empty one.
    pub(super) fn segments(&self) -> impl Iterator<Item = &str> {
        self.0[1..].split('/')
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Other escapes keep their letter case, which a signed URL may depend on.
fn tidy_escapes(raw: &str) -> Result<String, &'static str> {
    let mut tidy = String::with_capacity(raw.len());
    let mut bytes = raw.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'%' => {
                let value = raw
                    .get(at + 1..at + 3)
                    .filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
                    .and_then(|digits| u8::from_str_radix(digits, 16).ok())
                    .ok_or("the path has a `%` that two hexadecimal digits do not follow")?;
                if value.is_ascii_alphanumeric() || b"-._~".contains(&value) {
                    tidy.push(value.into());
                } else {
                    tidy.push_str(&raw[at..at + 3]);
                }
                bytes.nth(1);
            }
            b'\\' => return Err("the path has a backslash"),
            b'?' | b'#' => return Err("the path has a `?` or a `#`"),
            _ if byte.is_ascii_control() => return Err("the path has a control character"),
            b' ' | 0x80.. => tidy.push_str(percent_encoding::percent_encode_byte(byte)),
            _ => tidy.push(byte.into()),
        }
    }
    Ok(tidy)
}

fn check_hidden(segment: &str) -> Result<(), &'static str> {
    // Lax decoders read overlong forms, such as `%c0%ae`, as the ASCII that they spell.
    let once = percent_decode_str(segment).decode_utf8().map_err(|_| "the path is not UTF-8")?;
    let mut text = once.into_owned();
    for _ in 0..MAX_DECODINGS {
        if text.contains(|c: char| c.is_ascii_control()) {
            return Err("the path has an encoded control character");
        }
        let mut stems = text.split(['/', '\\']).filter_map(|piece| piece.split(DELIMITERS).next());
        if stems.any(|stem| stem.trim() == "..") {
            return Err("the path hides a `..` behind an escape or a `;`");
        }
        let again = decode(&text);
        if again == text {
            return Ok(());
        }
        text = again;
    }
    Err("the path is percent-encoded more than three times over")
}
