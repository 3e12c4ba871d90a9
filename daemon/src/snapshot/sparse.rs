//! Copies of sparse files that cost only their data.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, copy_file_range, seek};
use rustix::io::Errno;

pub const PAGE: u64 = 4096;

/// Makes `to`, sharing blocks with `from` where the filesystem can.
pub fn copy(from: &Path, to: &Path) -> io::Result<File> {
    let (from, to) = (File::open(from)?, File::create_new(to)?);
    if rustix::fs::ioctl_ficlone(&to, &from).is_err() {
        to.set_len(from.metadata()?.len())?;
        overlay(&from, &to)?;
    }
    Ok(to)
}

/// Writes the data of `from` over `to`, and leaves `to` as it is where `from` has holes.
pub fn overlay(from: &File, to: &File) -> io::Result<()> {
    let mut position = 0;
    while let Some((start, end)) = next_data(from, position)? {
        copy_range(from, start, to, start, end - start)?;
        position = end;
    }
    Ok(())
}

/// Shares the blocks where the filesystem can.
pub(super) fn copy_range(
    from: &File,
    mut read_at: u64,
    to: &File,
    mut write_at: u64,
    length: u64,
) -> io::Result<()> {
    let end = read_at + length;
    while read_at < end {
        let count = (end - read_at).min(1 << 30) as usize;
        if copy_file_range(from, Some(&mut read_at), to, Some(&mut write_at), count)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

pub(super) fn next_data(file: &File, from: u64) -> io::Result<Option<(u64, u64)>> {
    match seek(file, SeekFrom::Data(from)) {
        Ok(start) => Ok(Some((start, seek(file, SeekFrom::Hole(start))?))),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Whether this directory's filesystem tells a written page, even one of zeroes, from a hole.
/// A diff of memory means something only then; one that compresses or has large blocks does not.
pub fn holes_are_exact(dir: &Path) -> io::Result<bool> {
    let file = tempfile::tempfile_in(dir)?;
    file.set_len(1024 * PAGE)?;
    file.write_all_at(&[0; PAGE as usize], 5 * PAGE)?;
    file.sync_all()?;
    Ok(next_data(&file, 0)? == Some((5 * PAGE, 6 * PAGE)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_diff_replaces_only_the_pages_it_holds_and_holes_stay() {
        let dir = tempfile::tempdir().unwrap();
        assert!(holes_are_exact(dir.path()).unwrap());
        let make = |name: &str, pages: &[(u64, u8)]| {
            let file = File::create_new(dir.path().join(name)).unwrap();
            file.set_len(1 << 30).unwrap();
            for &(page, byte) in pages {
                file.write_all_at(&[byte; PAGE as usize], page * PAGE).unwrap();
            }
            file
        };
        make("base", &[(0, 1), (7, 2), (9000, 3)]);
        let diff = make("diff", &[(7, 0), (8, 4)]);
        let flat = copy(&dir.path().join("base"), &dir.path().join("flat")).unwrap();
        overlay(&diff, &flat).unwrap();

        let byte_at = |page: u64| {
            let mut byte = [9];
            flat.read_exact_at(&mut byte, page * PAGE).unwrap();
            byte[0]
        };
        assert_eq!([0, 1, 7, 8, 9000].map(byte_at), [1, 0, 0, 4, 3]);
        let file = flat.metadata().unwrap();
        assert!(file.len() == 1 << 30 && file.blocks() * 512 < 1 << 20);
    }
}
