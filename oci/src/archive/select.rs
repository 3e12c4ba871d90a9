//! Which of an archive's images the user means.

use crate::error::{printable, quote};
use crate::{Error, Reference, Result};

/// The entries of one image: several if it has several platforms.
pub(super) fn select<T>(
    mut entries: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    if let Some(tag) = tag {
        let offered: Vec<_> = entries.iter().flat_map(&names).collect();
        entries.retain(|entry| names(entry).iter().any(|name| is_named(name, tag)));
        if entries.is_empty() {
            return Err(Error::NotFound(format!(
                "the archive has no image tagged {}; it has {}",
                quote(tag),
                listed(&offered)
            )));
        }
    }
    let first = names(entries.first().ok_or_else(empty)?);
    if entries.iter().any(|entry| names(entry) != first) {
        return Err(ambiguous(&entries.iter().flat_map(&names).collect::<Vec<_>>()));
    }
    Ok(entries)
}

/// `wanted` is a whole name in any of its spellings, or only the part after the colon.
fn is_named(name: &str, wanted: &str) -> bool {
    let parsed = |text: &str| text.parse::<Reference>().ok();
    name == wanted
        || name.rsplit_once(':').is_some_and(|(_, tag)| tag == wanted)
        || parsed(name).is_some_and(|name| Some(name) == parsed(wanted))
}

pub(super) fn empty() -> Error {
    Error::BadImage("the archive holds no image".into())
}

pub(super) fn ambiguous(names: &[String]) -> Error {
    Error::BadImage(format!(
        "the archive holds several images, so choose one by its tag; it has {}",
        listed(names)
    ))
}

fn listed(names: &[String]) -> String {
    if names.is_empty() { "no usable tag".into() } else { printable(names.join(", ")) }
}
