//! Checks on the parts of requests. Each error names the field and the limit.

use std::collections::BTreeMap;

use super::{Error, Result};
use crate::limits;

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(problem())) }
}

/// The start of a client's text, for a message.
pub fn excerpt(text: &str) -> String {
    let shown: String = text.chars().take(80).flat_map(char::escape_debug).collect();
    if text.chars().nth(80).is_some() { shown + "…" } else { shown }
}

pub fn seconds(field: &str, value: Option<u64>) -> Result<Option<u64>> {
    let fits = value.is_none_or(|value| (1..=limits::SECONDS).contains(&value));
    require(fits, || format!("`{field}` must be from 1 to {}, or null", limits::SECONDS))?;
    Ok(value)
}

/// Bytes that will be handed to the guest's kernel.
pub fn c_string(field: &str, bytes: &[u8], most: usize) -> Result<()> {
    require(!bytes.contains(&0), || format!("`{field}` holds a NUL byte"))?;
    require(bytes.len() <= most, || format!("`{field}` is longer than {most} bytes"))
}

pub fn not_empty(field: &str, bytes: &[u8], most: usize) -> Result<()> {
    require(!bytes.is_empty(), || format!("`{field}` is empty"))?;
    c_string(field, bytes, most)
}

pub fn arguments(field: &str, items: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    let mut total = 0;
    for item in items {
        c_string(field, item.as_ref().as_bytes(), limits::ARGUMENT_BYTES)?;
        total += item.as_ref().len() + 1;
    }
    let most = limits::ARGUMENTS_BYTES;
    require(total <= most, || format!("`{field}` is longer than {most} bytes in all"))
}

pub fn env(env: &BTreeMap<String, String>) -> Result<()> {
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(Error::Invalid(format!(
            "`env`: \"{}\" is not a variable's name",
            excerpt(name)
        )));
    }
    arguments("env", env.iter().map(|(name, value)| format!("{name}={value}")))
}

/// A name that can stand in a path, and cannot be taken for an id.
pub fn name(field: &str, name: &str) -> Result<()> {
    let most = limits::NAME_BYTES;
    let fits = name.len() <= most
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    require(fits, || {
        format!(
            "`{field}` must be 1 to {most} letters, digits, `.`, `_` or `-`, starting with a letter or digit"
        )
    })?;
    require(name.parse::<crate::id::Id>().is_err(), || {
        format!("`{field}` cannot have the form of an id")
    })
}

pub fn labels(labels: &BTreeMap<String, String>) -> Result<()> {
    require(labels.len() <= limits::LABELS, || {
        format!("`labels` has more than {} entries", limits::LABELS)
    })?;
    for (name, value) in labels {
        let field = format!("labels.{}", excerpt(name));
        not_empty(&field, name.as_bytes(), limits::LABEL_NAME_BYTES)?;
        require(!name.contains('='), || format!("`{field}`: a label's name cannot hold `=`"))?;
        c_string(&field, value.as_bytes(), limits::LABEL_VALUE_BYTES)?;
    }
    Ok(())
}
