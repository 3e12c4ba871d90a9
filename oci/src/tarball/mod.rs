//! Tar headers, read as Docker reads them.
//!
//! The `tar` crate decodes single headers here, but its iterator is not used: that buffers long
//! names of any size, and splits PAX records at line feeds, which binary attributes contain.

mod pax;
mod sparse;

use std::io::Read;

use tar::Header;

use self::pax::Records;
use crate::error::quote;
use crate::limits::{PATH_BYTES, TAR_EXTENSION_BYTES};
use crate::tree::{Attributes, Piece, Time};
use crate::{Error, Result};

const BLOCK: u64 = 512;

pub(crate) struct Entry {
    pub name: Vec<u8>,
    pub kind: EntryKind,
    pub attributes: Attributes,
    /// The bytes of data that follow, without their padding.
    pub stored: u64,
}

pub(crate) enum EntryKind {
    /// Its pieces count from the start of the entry's data.
    File {
        size: u64,
        pieces: Vec<Piece>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharDevice {
        major: u64,
        minor: u64,
    },
    BlockDevice {
        major: u64,
        minor: u64,
    },
    Fifo,
}

pub(crate) fn padding(stored: u64) -> u64 {
    stored.wrapping_neg() % BLOCK
}

/// Reads the next entry's headers, and leaves `input` at the start of its data.
pub(crate) fn next_entry(input: &mut impl Read) -> Result<Option<Entry>> {
    let mut records = Records::default();
    let (mut long_name, mut long_link) = (None, None);
    while let Some(header) = read_header(input)? {
        match header.as_old().linkflag[0] {
            b'x' => records = Records::parse(&read_extension(input, &header)?)?,
            b'g' => drop(read_extension(input, &header)?),
            b'L' => long_name = Some(until_nul(read_extension(input, &header)?)),
            b'K' => long_link = Some(until_nul(read_extension(input, &header)?)),
            _ => {
                let name = records.get("GNU.sparse.name").or(records.get("path"));
                let name = name.map(Vec::from).or(long_name);
                let name = name.unwrap_or_else(|| header.path_bytes().into_owned());
                let link = records.get("linkpath").map(Vec::from).or(long_link);
                let link = link.or_else(|| header.link_name_bytes().map(Vec::from));
                return describe(input, &header, &records, &name, link.unwrap_or_default())
                    .map(Some)
                    .map_err(|error| error.within(&format!("entry {}", quote(&name))));
            }
        }
    }
    Ok(None)
}

fn describe(
    input: &mut impl Read,
    header: &Header,
    records: &Records,
    name: &[u8],
    link: Vec<u8>,
) -> Result<Entry> {
    if name.len().max(link.len()) > PATH_BYTES {
        return Err(Error::TooLarge(format!("a path is over the limit of {PATH_BYTES} bytes")));
    }
    if name.contains(&0) || link.contains(&0) {
        return Err(Error::BadImage("a path contains a NUL byte".into()));
    }
    let fields = header.as_old();
    let number = |key, field: &[u8]| records.number(key)?.map_or_else(|| numeric(field), Ok);
    let id = |key, field| {
        u32::try_from(number(key, field)?)
            .map_err(|_| Error::BadImage(format!("its {key} does not fit in 32 bits")))
    };
    let mtime = match records.time("mtime")? {
        Some(time) => time,
        None => Time { seconds: numeric(&fields.mtime)? as i64, nanoseconds: 0 },
    };
    let attributes = Attributes {
        permissions: (numeric(&fields.mode)? & 0o7777) as u16,
        uid: id("uid", &fields.uid)?,
        gid: id("gid", &fields.gid)?,
        mtime,
        xattrs: records.xattrs()?,
    };
    // Ustar and GNU headers have the device numbers in the same place.
    let device = |at: usize| numeric(&header.as_bytes()[at..at + 8]);
    // Only files have data, whatever size the header states.
    let mut stored = 0;
    let kind = match fields.linkflag[0] {
        0 if name.ends_with(b"/") => EntryKind::Directory,
        0 | b'0' | b'7' | b'S' => {
            stored = number("size", &fields.size)?;
            let (size, pieces) = sparse::layout(input, header, records, &mut stored)?;
            EntryKind::File { size, pieces }
        }
        b'1' => EntryKind::HardLink(link),
        b'2' => EntryKind::Symlink(link),
        b'3' => EntryKind::CharDevice { major: device(329)?, minor: device(337)? },
        b'4' => EntryKind::BlockDevice { major: device(329)?, minor: device(337)? },
        b'5' => EntryKind::Directory,
        b'6' => EntryKind::Fifo,
        other => {
            return Err(Error::BadImage(format!("tar type {} is not supported", quote([other]))));
        }
    };
    Ok(Entry { name: name.into(), kind, attributes, stored })
}

/// None at the end marker, or at the end of the data, since some tools write no marker.
fn read_header(input: &mut impl Read) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK as usize);
    input.take(BLOCK).read_to_end(&mut block).map_err(Error::from_stream)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    if block.len() < BLOCK as usize {
        return Err(Error::BadImage("this is not a tar archive, or it is cut short".into()));
    }
    let header = Header::from_byte_slice(&block).clone();
    block[148..156].fill(b' ');
    let unsigned: i64 = block.iter().map(|byte| i64::from(*byte)).sum();
    let signed: i64 = block.iter().map(|byte| i64::from(*byte as i8)).sum();
    if !header.cksum().is_ok_and(|stated| [unsigned, signed].contains(&stated.into())) {
        return Err(Error::BadImage(
            "this is not a tar archive, or it is damaged: a header has the wrong checksum".into(),
        ));
    }
    Ok(Some(header))
}

fn read_extension(input: &mut impl Read, header: &Header) -> Result<Vec<u8>> {
    let size = numeric(&header.as_old().size)?;
    if size > TAR_EXTENSION_BYTES {
        return Err(Error::TooLarge(format!(
            "a long name or PAX header is over the limit of {TAR_EXTENSION_BYTES} bytes"
        )));
    }
    let mut bytes = vec![0; (size + padding(size)) as usize];
    input.read_exact(&mut bytes).map_err(Error::from_stream)?;
    bytes.truncate(size as usize);
    Ok(bytes)
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
    bytes
}

/// Octal, or base 256 if the top bit is set. A blank field is zero; a negative one wraps around.
fn numeric(field: &[u8]) -> Result<u64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let top = i128::from((first << 1) as i8 >> 1);
        let value = rest.iter().fold(top, |value, byte| (value << 8) | i128::from(*byte));
        return i64::try_from(value).map(|value| value as u64).map_err(|_| not_a_number(field));
    }
    let text = str::from_utf8(field).map_err(|_| not_a_number(field))?;
    match text.trim_matches([' ', '\0']) {
        "" => Ok(0),
        digits => u64::from_str_radix(digits, 8).map_err(|_| not_a_number(field)),
    }
}

fn decimal(text: &[u8]) -> Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| not_a_number(text))
}

fn not_a_number(text: &[u8]) -> Error {
    Error::BadImage(format!("a tar header has {} in place of a number", quote(text)))
}
