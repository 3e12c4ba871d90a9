//! Where a file's stored bytes belong: GNU tar's old sparse format, and its PAX formats 0.0 to 1.0.

use std::io::Read;

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader, Header};

use super::pax::Records;
use super::{BLOCK, decimal, numeric};
use crate::limits::SPARSE_PIECES;
use crate::tree::Piece;
use crate::{Error, Result};

/// Gives the file's size and pieces. A map in front of the data is read, and taken off `stored`.
pub(super) fn layout(
    input: &mut impl Read,
    header: &Header,
    records: &Records,
    stored: &mut u64,
) -> Result<(u64, Vec<Piece>)> {
    let stated = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?);
    // A map is a flat list: offset, length, offset, length.
    let (size, map) = if header.entry_type().is_gnu_sparse() {
        let gnu = header.as_gnu().ok_or_else(malformed)?;
        (numeric(&gnu.realsize)?, map_in_headers(input, gnu)?)
    } else if let Some(size) = stated {
        let in_data = records.number("GNU.sparse.major")? == Some(1);
        (size, if in_data { map_in_data(input, stored)? } else { map_in_records(records)? })
    } else {
        (*stored, vec![0, *stored])
    };
    admit(map.len())?;
    let mut pieces = Vec::with_capacity(map.len() / 2);
    let (mut from, mut end) = (0, 0);
    for pair in map.chunks(2) {
        let &[to, length] = pair else { return Err(malformed()) };
        let next = to.checked_add(length).filter(|next| to >= end && *next <= size);
        end = next.ok_or_else(malformed)?;
        if length > 0 {
            pieces.push(Piece { from, to, length });
            from += length;
        }
    }
    if from != *stored {
        return Err(malformed());
    }
    Ok((size, pieces))
}

fn map_in_headers(input: &mut impl Read, gnu: &GnuHeader) -> Result<Vec<u64>> {
    let mut map = Vec::new();
    let mut add = |slots: &[GnuSparseHeader]| {
        for slot in slots.iter().filter(|slot| !slot.is_empty()) {
            map.extend([numeric(&slot.offset)?, numeric(&slot.numbytes)?]);
        }
        admit(map.len())
    };
    add(&gnu.sparse)?;
    let mut continued = gnu.is_extended();
    while continued {
        let mut block = GnuExtSparseHeader::new();
        input.read_exact(block.as_mut_bytes()).map_err(Error::from_stream)?;
        add(block.sparse())?;
        continued = block.is_extended();
    }
    Ok(map)
}

fn map_in_records(records: &Records) -> Result<Vec<u64>> {
    match records.get("GNU.sparse.map") {
        Some(list) => list.split(|byte| *byte == b',').map(decimal).collect(),
        None => {
            let pairs = records.all("GNU.sparse.offset").zip(records.all("GNU.sparse.numbytes"));
            pairs.flat_map(|(offset, length)| [offset, length]).map(decimal).collect()
        }
    }
}

/// Decimal lines, padded to a whole block: the number of pieces, and then the map.
fn map_in_data(input: &mut impl Read, stored: &mut u64) -> Result<Vec<u64>> {
    let (mut pieces, mut map, mut line) = (None, Vec::new(), Vec::new());
    loop {
        *stored = stored.checked_sub(BLOCK).ok_or_else(malformed)?;
        let mut block = [0; BLOCK as usize];
        input.read_exact(&mut block).map_err(Error::from_stream)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            let number = decimal(&std::mem::take(&mut line))?;
            match pieces {
                None => pieces = Some(number),
                Some(_) => map.push(number),
            }
            if pieces.and_then(|pieces| pieces.checked_mul(2)) == Some(map.len() as u64) {
                return Ok(map);
            }
        }
        admit(map.len())?;
        if line.len() > BLOCK as usize {
            return Err(malformed());
        }
    }
}

fn admit(numbers: usize) -> Result<()> {
    if numbers / 2 > SPARSE_PIECES {
        return Err(Error::TooLarge(format!(
            "the sparse file is over the limit of {SPARSE_PIECES} pieces"
        )));
    }
    Ok(())
}

fn malformed() -> Error {
    Error::BadImage("the sparse file's map is malformed".into())
}
