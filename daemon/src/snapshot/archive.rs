//! Sparse files and directories as one stream, for backups and for the bucket.
//!
//! Each entry is a line of JSON, and a file's is followed by its extents. An extent is an offset and
//! a length, as little-endian 64-bit numbers, and that many bytes. One of no length ends a file.
//! Unlike tar, this stays well-formed when a file changes as it is read.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const LINE_BYTES: u64 = 64 * 1024;
pub const EXTENT_BYTES: u64 = 1 << 20;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
pub const DAMAGED: &str = "it is damaged or incomplete";

/// Paths are percent-encoded.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Directory { path: String },
    File { path: String, mode: u32, bytes: u64 },
    End,
}

pub fn write_line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", serde_json::to_string(value)?)
}

fn encode(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

pub fn write_end(out: &mut dyn Write) -> io::Result<()> {
    write_line(out, &Entry::End)
}

/// Takes the length that the file has now, and leaves out its holes.
pub fn write_file(out: &mut dyn Write, name: &Path, file: &File) -> io::Result<()> {
    let found = file.metadata()?;
    let (mode, bytes) = (found.mode() & 0o777, found.len());
    write_line(out, &Entry::File { path: encode(name), mode, bytes })?;
    let (mut buffer, mut position) = (vec![0; EXTENT_BYTES.min(bytes) as usize], 0);
    loop {
        let data = seek(file, SeekFrom::Data(position))
            .and_then(|start| Ok((start, seek(file, SeekFrom::Hole(start))?)));
        let (start, end) = match data {
            Err(Errno::NXIO) => break,
            data => data?,
        };
        let wanted = end.min(bytes).saturating_sub(start).min(EXTENT_BYTES);
        let count = file.read_at(&mut buffer[..wanted as usize], start)?;
        if count == 0 {
            break;
        }
        out.write_all([start, count as u64].map(u64::to_le_bytes).as_flattened())?;
        out.write_all(&buffer[..count])?;
        position = start + count as u64;
    }
    out.write_all(&[0; 16])
}

/// `None` if it has gone, or is a link or anything else but a regular file.
pub fn open_regular(path: &Path) -> anyhow::Result<Option<File>> {
    let opened =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    match opened {
        Ok(file) => Ok(file.metadata()?.is_file().then_some(file)),
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ELOOP | libc::ENXIO)) =>
        {
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Writes the directory `name` in `base`, with all that is still in it when its turn comes.
pub fn write_tree(out: &mut dyn Write, base: &Path, name: &Path) -> anyhow::Result<()> {
    let dir = base.join(name);
    let entries = match fs::read_dir(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot read {}", dir.display()))?,
    };
    write_line(out, &Entry::Directory { path: encode(name) })?;
    for entry in entries {
        let entry = entry?;
        let name = name.join(entry.file_name());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            write_tree(out, base, &name)?;
        } else if let Some(file) = open_regular(&entry.path())? {
            write_file(out, &name, &file)?;
        }
    }
    Ok(())
}

pub fn read_line(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    input.take(LINE_BYTES).read_until(b'\n', &mut line).map(|_| line)
}

/// Unpacks up to the end into `base`. It makes no links and replaces no file, so nothing lands outside.
pub fn unpack(
    input: &mut impl BufRead,
    base: &Path,
    belongs: impl Fn(&Path) -> bool,
) -> anyhow::Result<()> {
    let place = |path: &str| {
        let name = PathBuf::from(OsString::from_vec(percent_decode_str(path).collect()));
        let is_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside && belongs(&name), "it holds {name:?}, which does not belong there");
        Ok(base.join(name))
    };
    loop {
        let (path, made) = match serde_json::from_slice(&read_line(input)?).context(DAMAGED)? {
            Entry::End => return Ok(()),
            Entry::Directory { path } => {
                let made = fs::create_dir_all(place(&path)?);
                (path, made)
            }
            Entry::File { path, mode, bytes } => {
                let made = unpack_file(input, &place(&path)?, mode, bytes);
                (path, made)
            }
        };
        made.with_context(|| format!("cannot write {path}"))?;
    }
}

fn unpack_file(input: &mut impl Read, path: &Path, mode: u32, bytes: u64) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(bytes)?;
    let mut buffer = Vec::new();
    loop {
        let mut numbers = [[0; 8]; 2];
        input.read_exact(numbers.as_flattened_mut())?;
        let [start, count] = numbers.map(u64::from_le_bytes);
        if count == 0 {
            return file.set_permissions(Permissions::from_mode(mode & 0o777));
        }
        if count > EXTENT_BYTES || start.saturating_add(count) > bytes {
            return Err(io::Error::other(DAMAGED));
        }
        buffer.resize(count as usize, 0);
        input.read_exact(&mut buffer)?;
        file.write_all_at(&buffer, start)?;
    }
}

/// Makes a file or a directory outlast a power failure, with all that is in it.
pub fn sync_tree(path: &Path) -> io::Result<()> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    if file.metadata()?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    file.sync_all()
}
