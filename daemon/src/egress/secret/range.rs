//! Byte ranges, with which a guest could read a value in pieces too small to recognise.
//!
//! The server is asked for a margin on both sides, wide enough for any form of any value. The answer
//! is masked, and then cut to what the guest asked for.

use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, IF_RANGE, RANGE};
use hyper::http::response::Parts;
use hyper::{HeaderMap, StatusCode};

use super::redact::Unreadable;

/// A JSON or HTML escape is the longest way to write a character.
const MARGIN: u64 = 6 * super::MAX_VALUE_BYTES as u64;

#[derive(Clone, Copy)]
pub enum Wanted {
    From { first: u64, last: Option<u64> },
    Last(u64),
}

/// The part of a body that the guest gets.
#[derive(Clone, Copy)]
pub struct Window {
    pub skip: u64,
    pub length: u64,
}

/// A range that cannot be widened is dropped, as any server may do. Other units than bytes stay.
pub fn widen(method: &str, headers: &mut HeaderMap) -> Option<Wanted> {
    let ranges = headers.get_all(RANGE).iter();
    let ranges: Vec<_> =
        ranges.map(|range| String::from_utf8_lossy(range.as_bytes()).to_lowercase()).collect();
    if !ranges.iter().any(|range| range.contains("bytes")) {
        return None;
    }
    let wanted = match &ranges[..] {
        [range] if method == "GET" => parse(range),
        _ => None,
    };
    let Some(wanted) = wanted else {
        headers.remove(RANGE);
        headers.remove(IF_RANGE);
        return None;
    };
    // Many servers read these as signed numbers.
    let beyond = |number: u64| number.saturating_add(MARGIN).min(i64::MAX as u64).to_string();
    let (first, last) = match wanted {
        Wanted::From { first, last } => {
            (first.saturating_sub(MARGIN).to_string(), last.map(beyond).unwrap_or_default())
        }
        Wanted::Last(count) => (String::new(), beyond(count)),
    };
    headers.insert(RANGE, header(format!("bytes={first}-{last}")));
    Some(wanted)
}

fn parse(range: &str) -> Option<Wanted> {
    match range.trim().strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", count) => Some(Wanted::Last(count.parse().ok()?)),
        (first, "") => Some(Wanted::From { first: first.parse().ok()?, last: None }),
        (first, last) => {
            let (first, last) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then_some(Wanted::From { first, last: Some(last) })
        }
    }
}

/// Makes the head of a 206 answer to the widened range into one to the guest's own.
pub fn narrow(wanted: Wanted, head: &mut Parts) -> Result<Window, Unreadable> {
    let (start, end, total) = content_range(&head.headers).ok_or(Unreadable::Range)?;
    let (first, last) = match wanted {
        Wanted::From { first, last } => (first, last.map_or(end, |last| last.min(end))),
        Wanted::Last(count) => (total.unwrap_or(end + 1).saturating_sub(count), end),
    };
    let (range, window) = match total {
        Some(total) if first >= total => {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            head.extensions.remove::<hyper::ext::ReasonPhrase>();
            (format!("bytes */{total}"), Window { skip: 0, length: 0 })
        }
        _ if first < start || first > last => return Err(Unreadable::Range),
        _ => {
            let total = total.map_or("*".to_owned(), |total| total.to_string());
            let window = Window { skip: first - start, length: last - first + 1 };
            (format!("bytes {first}-{last}/{total}"), window)
        }
    };
    head.headers.insert(CONTENT_RANGE, header(range));
    head.headers.insert(CONTENT_LENGTH, window.length.into());
    Ok(window)
}

/// Whether a partial answer counts something else than bytes, such as a list's items.
pub fn has_other_unit(headers: &HeaderMap) -> bool {
    let range = headers.get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
    range.is_some_and(|range| !range.to_ascii_lowercase().contains("bytes"))
}

fn content_range(headers: &HeaderMap) -> Option<(u64, u64, Option<u64>)> {
    let text = headers.get(CONTENT_RANGE)?.to_str().ok()?.to_ascii_lowercase();
    let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (start, end) = range.split_once('-')?;
    let (start, end) = (start.parse().ok()?, end.parse().ok()?);
    let total = if total == "*" { None } else { Some(total.parse().ok()?) };
    (start <= end && end < total.unwrap_or(u64::MAX)).then_some((start, end, total))
}

fn header(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("a unit and numbers fit in a header")
}
