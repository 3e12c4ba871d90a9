//! The forms in which servers commonly give a value back. They are matched in either case.

use std::collections::BTreeSet;
use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

/// What each kind of percent-encoder leaves alone, beside letters and digits.
const UNRESERVED: [&str; 6] = ["", "-._~", "-._~/", "-._~!*'()", "-._*", "-._"];
/// What each kind of JSON encoder writes as `\u00XX`.
const JSON_NUMBERED: [&str; 4] = ["", "<>&", "<>&='", "<>&'+`\""];
/// How each kind of HTML encoder writes `"` and `'`.
const HTML_QUOTES: [(&str, &str); 5] = [
    ("\"", "'"),
    ("&quot;", "&#39;"),
    ("&quot;", "&#039;"),
    ("&quot;", "&#x27;"),
    ("&#34;", "&#39;"),
];

pub fn of(value: &str) -> BTreeSet<String> {
    let mut forms = BTreeSet::from([hex::encode(value), utf16(value)]);
    forms.extend(escaped(value));
    for encoded in base64(value) {
        forms.insert(encoded.replace('+', "-").replace('/', "_"));
        forms.extend(escaped(&encoded));
    }
    forms.remove("");
    forms
}

/// Of a text that has the value anywhere in it, such as a Basic pair: the digits that depend on the
/// value alone, and those with the last digit that it gives when it ends the text.
fn base64(value: &str) -> impl Iterator<Item = String> {
    (0..3).flat_map(move |offset: usize| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], value.as_bytes()].concat());
        let (start, whole) = ((offset * 8).div_ceil(6), (offset + value.len()) * 8 / 6);
        [whole, encoded.len()].map(|end| encoded.get(start..end).unwrap_or_default().to_owned())
    })
}

/// Without the outer zero, so that it fits both byte orders.
fn utf16(value: &str) -> String {
    value.chars().flat_map(|c| ['\0', c]).skip(1).collect()
}

/// `text` itself, too.
fn escaped(text: &str) -> Vec<String> {
    let mut forms = vec![text.to_owned()];
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return forms;
    }
    for kept in UNRESERVED {
        let form = numbered(text, "%", |c| !c.is_ascii_alphanumeric() && !kept.contains(c));
        forms.extend([form.replace("%20", "+"), form]);
    }
    for set in JSON_NUMBERED {
        let form = numbered(&text.replace('\\', r"\\"), r"\u00", |c| set.contains(c));
        let form = form.replace('"', "\\\"");
        forms.extend([form.replace('/', r"\/"), form]);
    }
    let html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    forms.extend(
        HTML_QUOTES.map(|(double, single)| html.replace('"', double).replace('\'', single)),
    );
    forms
}

fn numbered(text: &str, prefix: &str, is_escaped: impl Fn(char) -> bool) -> String {
    let mut form = String::new();
    for c in text.chars() {
        if is_escaped(c) {
            let _ = write!(form, "{prefix}{:02x}", u32::from(c));
        } else {
            form.push(c);
        }
    }
    form
}
