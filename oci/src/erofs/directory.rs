//! Directory blocks: fixed-size entries, then their names. The kernel searches them by bisection,
//! so all names, `.` and `..` among them, are sorted by their bytes.

use super::{BLOCK, damaged, get};
use crate::Result;
use crate::limits::NAME_BYTES;

const ENTRY_BYTES: usize = 12;
const NAME_OFFSET: usize = 8;

pub(super) struct Entry<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub file_type: u8,
}

/// The last block is not padded.
pub(super) fn encode(mut entries: Vec<Entry<'_>>) -> Vec<u8> {
    entries.sort_by_key(|entry| entry.name);
    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += ENTRY_BYTES + entry.name.len();
            used <= BLOCK as usize
        });
        let (block, later) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
        let mut name_offset = block.len() * ENTRY_BYTES;
        for entry in block {
            bytes.extend(entry.nid.to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([entry.file_type, 0]);
            name_offset += entry.name.len();
        }
        block.iter().for_each(|entry| bytes.extend_from_slice(entry.name));
        rest = later;
    }
    bytes
}

/// The names and nids in one block, without `.` and `..`.
pub(super) fn decode(block: &[u8]) -> Result<Vec<(&[u8], u64)>> {
    let name_offset =
        |index| get(block, index * ENTRY_BYTES + NAME_OFFSET, 2).map(|at| at as usize);
    let count = name_offset(0)? / ENTRY_BYTES;
    if count == 0 {
        return Err(damaged("a directory block is empty"));
    }
    let mut entries = Vec::new();
    for index in 0..count {
        let end = if index + 1 < count { name_offset(index + 1)? } else { block.len() };
        let padded = block.get(name_offset(index)?..end).unwrap_or_default();
        let name = padded.split(|byte| *byte == 0).next().unwrap_or_default();
        if !(1..=NAME_BYTES).contains(&name.len()) || name.contains(&b'/') {
            return Err(damaged("a directory holds an impossible name"));
        }
        if !matches!(name, b"." | b"..") {
            entries.push((name, get(block, index * ENTRY_BYTES, 8)?));
        }
    }
    Ok(entries)
}
