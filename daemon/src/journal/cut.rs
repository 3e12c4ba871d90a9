//! Shortens an event that is too long, whichever of its texts and lists make it so.

use blastwall_protocol::rest::EventKind;
use serde::Serialize;
use serde_json::Value;

pub const EVENT_BYTES: usize = 8 * 1024;
const MARK: &str = "…";
/// The longest text and the longest list, tried in turn.
const STEPS: [(usize, usize); 5] = [(4096, 256), (1024, 64), (256, 16), (256, 4), (64, 1)];
/// No struct has this many fields, so only maps, such as a command's variables, lose entries.
const FIELDS: usize = 16;

/// Also gives its size as JSON.
pub fn fit(kind: EventKind) -> (EventKind, usize) {
    let bytes = size(&kind);
    if bytes <= EVENT_BYTES {
        return (kind, bytes);
    }
    let mut value = serde_json::to_value(&kind).unwrap_or_default();
    for (text, items) in STEPS {
        shorten(&mut value, text, items);
        if size(&value) <= EVENT_BYTES {
            break;
        }
    }
    let kind = serde_json::from_value(value).unwrap_or(kind);
    let bytes = size(&kind);
    (kind, bytes)
}

pub fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

fn shorten(value: &mut Value, text: usize, items: usize) {
    match value {
        Value::String(string) => cut(string, text),
        Value::Array(list) => {
            if list.len() > items {
                list.truncate(items);
                if list.iter().any(Value::is_string) {
                    list.push(MARK.into());
                }
            }
            list.iter_mut().for_each(|item| shorten(item, text, items));
        }
        Value::Object(map) => {
            let entries = std::mem::take(map).into_iter().take(items.max(FIELDS));
            map.extend(entries.map(|(mut name, mut value)| {
                cut(&mut name, text);
                shorten(&mut value, text, items);
                (name, value)
            }));
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn cut(text: &mut String, most: usize) {
    if text.len() > most {
        let end = (0..=most).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        text.replace_range(end.., MARK);
    }
}
