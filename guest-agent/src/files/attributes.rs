//! Extended attributes in the `user.` namespace, as text.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use blastwall_protocol::guest::MAX_ATTRIBUTE_BYTES;
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr, llistxattr};

const NAMESPACE: &str = "user.";

/// Leaves out what cannot be read, is not text or does not fit.
pub fn read(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = ([0; MAX_ATTRIBUTE_BYTES], [0; MAX_ATTRIBUTE_BYTES]);
    let length = llistxattr(path, &mut names[..]).unwrap_or(0);
    let mut room = MAX_ATTRIBUTE_BYTES;
    let attribute = |name: &[u8]| {
        let short = str::from_utf8(name).ok()?.strip_prefix(NAMESPACE)?;
        let length = lgetxattr(path, name, &mut value[..]).ok()?;
        let text = str::from_utf8(&value[..length]).ok()?;
        room = room.checked_sub(short.len() + length)?;
        Some((short.to_owned(), text.to_owned()))
    };
    names[..length].split(|byte| *byte == 0).filter_map(attribute).collect()
}

pub fn write(file: &File, attributes: &BTreeMap<String, String>) -> io::Result<()> {
    for (name, value) in attributes {
        fsetxattr(file, format!("{NAMESPACE}{name}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
