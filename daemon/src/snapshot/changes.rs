//! The file that holds the pages which one snapshot changed.
//!
//! A VMM marks an unchanged page with a hole, but backups and `cp` make and fill holes as they
//! please. So the runs of pages are stored end to end, with a table after them: each run's offset
//! and length, then the number of runs, as big-endian 64-bit numbers, and then `MAGIC`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::sparse::{copy_range, next_data};

const MAGIC: [u8; 8] = *b"bwpages1";
const ENTRY_BYTES: u64 = 16;

/// Makes `to` from all that is not a hole in `changed`.
pub fn pack(changed: &File, to: &Path) -> io::Result<()> {
    let to = File::create_new(to)?;
    let (mut table, mut position, mut packed) = (Vec::new(), 0, 0);
    while let Some((start, end)) = next_data(changed, position)? {
        copy_range(changed, start, &to, packed, end - start)?;
        table.extend([start, end - start].map(u64::to_be_bytes));
        (position, packed) = (end, packed + (end - start));
    }
    table.extend([(table.len() as u64 / 2).to_be_bytes(), MAGIC]);
    to.write_all_at(table.as_flattened(), packed)
}

/// Writes the pages of the file at `changes` to their places in `memory`.
pub fn apply(changes: &Path, memory: &File) -> io::Result<()> {
    let damaged = || {
        let name = changes.file_name().unwrap_or_default().display();
        io::Error::new(ErrorKind::InvalidData, format!("the table of pages in {name} is damaged"))
    };
    let (from, memory_bytes) = (File::open(changes)?, memory.metadata()?.len());
    let trailer_at = from.metadata()?.len().checked_sub(ENTRY_BYTES).ok_or_else(damaged)?;
    let mut trailer = [[0; 8]; 2];
    from.read_exact_at(trailer.as_flattened_mut(), trailer_at)?;
    let runs = u64::from_be_bytes(trailer[0]);
    if trailer[1] != MAGIC || runs > trailer_at / ENTRY_BYTES {
        return Err(damaged());
    }
    let table_at = trailer_at - runs * ENTRY_BYTES;
    let mut table = vec![[[0; 8]; 2]; runs as usize];
    from.read_exact_at(table.as_flattened_mut().as_flattened_mut(), table_at)?;
    let mut packed = 0;
    for [offset, length] in table.into_iter().map(|run| run.map(u64::from_be_bytes)) {
        if offset.saturating_add(length) > memory_bytes || length > table_at - packed {
            return Err(damaged());
        }
        copy_range(&from, packed, memory, offset, length)?;
        packed += length;
    }
    if packed == table_at { Ok(()) } else { Err(damaged()) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::sparse::PAGE;
    use super::*;

    fn memory(dir: &Path, pages: &[(u64, u8)]) -> File {
        let file = tempfile::tempfile_in(dir).unwrap();
        file.set_len(64 * PAGE).unwrap();
        for &(page, byte) in pages {
            file.write_all_at(&[byte; PAGE as usize], page * PAGE).unwrap();
        }
        file
    }

    #[test]
    fn a_page_of_zeroes_is_a_change_and_a_hole_is_none() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("changes");
        pack(&memory(dir.path(), &[(7, 0), (8, 4), (63, 5)]), &path).unwrap();

        let table = [7 * PAGE, 2 * PAGE, 63 * PAGE, PAGE, 2].map(u64::to_be_bytes);
        let pages = [0, 4, 5].map(|byte| [byte; PAGE as usize]);
        let stored = [pages.as_flattened(), table.as_flattened(), b"bwpages1"].concat();
        assert!(fs::read(&path).unwrap() == stored, "the first stored form must not change");

        let base = memory(dir.path(), &[(0, 1), (7, 2), (9, 3)]);
        apply(&path, &base).unwrap();
        let byte_at = |page: u64| {
            let mut byte = [9];
            base.read_exact_at(&mut byte, page * PAGE).unwrap();
            byte[0]
        };
        assert_eq!([0, 1, 7, 8, 9, 63].map(byte_at), [1, 0, 0, 4, 3, 5]);
    }

    #[test]
    fn a_damaged_table_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("changes");
        pack(&memory(dir.path(), &[(7, 1)]), &path).unwrap();
        let whole = fs::read(&path).unwrap();
        // The top byte of the offset, of the length, of the number of runs, and of the magic.
        for from_end in [32, 24, 16, 8] {
            let mut bytes = whole.clone();
            bytes[whole.len() - from_end] = 0xff;
            fs::write(&path, bytes).unwrap();
            let error = apply(&path, &memory(dir.path(), &[])).unwrap_err();
            assert_eq!(error.to_string(), "the table of pages in changes is damaged");
        }
    }
}
