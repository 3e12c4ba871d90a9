//! Writes a policy as a person would: a section for each part, and one rule a line.

use anyhow::Result;
use blastwall_protocol::rest::Policy;
use serde_json::{Map, Value};

use crate::console;

/// Keys that are not here follow, by name.
const ORDER: [&str; 12] = [
    "egress",
    "commands",
    "filesystem",
    "mode",
    "default",
    "allow",
    "ask",
    "host",
    "methods",
    "paths",
    "operations",
    "writable",
];

pub fn to_toml(policy: &Policy) -> Result<String> {
    let sections = serde_json::from_value(serde_json::to_value(policy)?)?;
    let sections = in_order(&sections).into_iter().map(|(name, section)| {
        let mut text = format!("[{name}]\n");
        for (name, value) in section.as_object().map(in_order).unwrap_or_default() {
            let value = match value.as_array().map(Vec::as_slice) {
                Some([]) if name == "deny" => continue,
                Some(items @ [_, ..]) => {
                    let lines = items.iter().map(|item| format!("  {},\n", inline(item)));
                    format!("[\n{}]", lines.collect::<String>())
                }
                _ => inline(value),
            };
            text += &format!("{} = {value}\n", key(name));
        }
        text
    });
    Ok(sections.collect::<Vec<_>>().join("\n"))
}

fn in_order(table: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let rank = |key: &str| ORDER.iter().position(|known| *known == key).unwrap_or(ORDER.len());
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|&(key, _)| (rank(key), key));
    entries
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", "))
        }
        Value::Object(table) if !table.is_empty() => {
            let pairs = in_order(table).into_iter();
            let pairs = pairs.map(|(name, value)| format!("{} = {}", key(name), inline(value)));
            format!("{{ {} }}", pairs.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

fn key(name: &str) -> String {
    let bare = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if bare && !name.is_empty() { name.to_owned() } else { quoted(name) }
}

/// A JSON string is a TOML string too, once DEL is escaped as well.
pub fn quoted(text: &str) -> String {
    console::json(&Value::from(text).to_string()).trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::super::parse;
    use super::*;

    #[test]
    fn a_tidy_file_is_written_back_as_it_was() {
        let text = r#"[egress]
default = "ask"
allow = [
  "a.test",
  { host = "b.test", methods = ["GET"], paths = ["/\"\\\n\u001b\u007f\u202eé"] },
  { host = "c.test", git_push = {}, only_secrets = true },
]
deny = [
  { host = "d.test", graphql = { operations = ["mutation"], fields = ["drop*"] } },
]

[filesystem]
writable = []

[secrets]
"A B" = "one"
TOKEN = "two"
"#;
        assert_eq!(to_toml(&parse(text).unwrap().0).unwrap(), text);
        assert_eq!(to_toml(&Policy::default()).unwrap(), "[egress]\nallow = []\n");
    }
}
