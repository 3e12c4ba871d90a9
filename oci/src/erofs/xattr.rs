//! Extended attributes behind an inode: a header, the ids of shared entries, then its own entries.

use super::{damaged, get};
use crate::Result;
use crate::tree::Xattr;

const HEADER_BYTES: usize = 12;
const SHARED_COUNT: usize = 4;
/// The size of an id and of an entry's head, and the alignment of entries.
pub(super) const WORD: usize = 4;

/// An entry names its prefix by a number.
const PREFIXES: [(u8, &[u8]); 4] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (6, b"security."),
];

pub(super) fn encode(xattrs: &[Xattr]) -> Vec<u8> {
    let mut bytes = vec![0; if xattrs.is_empty() { 0 } else { HEADER_BYTES }];
    for Xattr { name, value } in xattrs {
        for (number, prefix) in PREFIXES {
            let Some(suffix) = name.strip_prefix(prefix) else { continue };
            bytes.extend([suffix.len() as u8, number]);
            bytes.extend((value.len() as u16).to_le_bytes());
            bytes.extend(suffix.iter().chain(value));
            bytes.resize(bytes.len().next_multiple_of(WORD), 0);
        }
    }
    bytes
}

/// The inode's field for an area of this size.
pub(super) fn count_field(bytes: usize) -> u16 {
    bytes.checked_sub(HEADER_BYTES).map_or(0, |entries| (entries / WORD + 1) as u16)
}

pub(super) fn area_bytes(count_field: u64) -> u64 {
    count_field.checked_sub(1).map_or(0, |words| HEADER_BYTES as u64 + words * WORD as u64)
}

/// The size of the entry that starts with `head`, without padding.
pub(super) fn entry_bytes(head: &[u8]) -> Result<usize> {
    Ok(WORD + (get(head, 0, 1)? + get(head, 2, 2)?) as usize)
}

/// `shared` fetches a whole entry by its id.
pub(super) fn decode(area: &[u8], shared: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Box<[Xattr]>> {
    if area.is_empty() {
        return Ok(Box::default());
    }
    let mut found = Vec::new();
    let mut offset = HEADER_BYTES;
    for _ in 0..get(area, SHARED_COUNT, 1)? {
        found.extend(name_and_value(&shared(get(area, offset, WORD)?)?));
        offset += WORD;
    }
    while offset < area.len() {
        let entry = area.get(offset..offset + entry_bytes(&area[offset..])?);
        let entry = entry.ok_or_else(|| damaged("an attribute is cut short"))?;
        found.extend(name_and_value(entry));
        offset += entry.len().next_multiple_of(WORD);
    }
    Xattr::keep(found)
}

fn name_and_value(entry: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let [name_bytes, number, _, _, rest @ ..] = entry else { return None };
    let (_, prefix) = PREFIXES.into_iter().find(|(known, _)| known == number)?;
    let (suffix, value) = rest.split_at_checked(usize::from(*name_bytes))?;
    Some(([prefix, suffix].concat(), value.to_vec()))
}
