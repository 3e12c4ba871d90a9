//! The backup file.
//!
//! ```text
//! blastwall-backup 1      the format's version
//! {"release": …}          the header
//! {"file": …} extents     root's files, ended by the line "end"
//! {"file": …} extents     the API process's files, likewise
//! 32 bytes                the SHA-256 of all that comes before
//! ```
//!
//! An extent is an offset and a length, as little-endian 64-bit numbers, and that many bytes. One
//! of no length ends a file. Unlike tar, this stays well-formed when a file changes as it is read.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const MAGIC: &str = "blastwall-backup ";
const VERSION: u32 = 1;
const RELEASE: &str = env!("CARGO_PKG_VERSION");
const LINE_BYTES: u64 = 64 * 1024;
const EXTENT_BYTES: u64 = 1 << 20;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const DAMAGED: &str = "it is damaged or incomplete";

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// Of the program that wrote it.
    pub release: String,
    pub created_at: DateTime<Utc>,
    /// What the database calls the host that its records belong to.
    pub node: String,
}

/// Paths are percent-encoded.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Directory { path: String },
    File { path: String, mode: u32, bytes: u64 },
    End,
}

/// Sums up what passes through it.
pub struct Summing<W>(W, digest::Context);

impl<W: Write> Summing<W> {
    pub fn new(inner: W) -> Self {
        Self(inner, digest::Context::new(&SHA256))
    }

    /// Appends the sum, without which the file is no backup.
    pub fn seal(mut self) -> io::Result<()> {
        self.0.write_all(self.1.finish().as_ref())?;
        self.0.flush()
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn write_line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", serde_json::to_string(value)?)
}

fn encode(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

pub fn write_header(out: &mut dyn Write, node: &str) -> io::Result<()> {
    writeln!(out, "{MAGIC}{VERSION}")?;
    write_line(out, &Header { release: RELEASE.into(), created_at: Utc::now(), node: node.into() })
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

fn read_line(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    input.take(LINE_BYTES).read_until(b'\n', &mut line).map(|_| line)
}

/// Refuses what this release cannot open.
pub fn read_header(input: &mut impl BufRead) -> anyhow::Result<Header> {
    let first = read_line(input)?;
    let version = str::from_utf8(&first).ok().and_then(|line| line.strip_prefix(MAGIC));
    let Some(version) = version.and_then(|version| version.trim().parse::<u32>().ok()) else {
        bail!("it is not a Blastwall backup");
    };
    ensure!(version <= VERSION, "it has format {version}, from a newer release of Blastwall");
    let header: Header = serde_json::from_slice(&read_line(input)?).context(DAMAGED)?;
    let numbers = |release: &str| -> Vec<u32> {
        release.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
    };
    ensure!(
        numbers(&header.release) <= numbers(RELEASE),
        "it is from Blastwall {}, which is newer than this release, {RELEASE}",
        header.release
    );
    Ok(header)
}

/// Reads all `length` bytes of a backup.
pub fn verify(mut input: impl BufRead, length: u64) -> anyhow::Result<()> {
    let (mut sum, mut stated) = (Summing::new(io::sink()), [0; SHA256_OUTPUT_LEN]);
    io::copy(&mut (&mut input).take(length.saturating_sub(stated.len() as u64)), &mut sum)?;
    input.read_exact(&mut stated).context(DAMAGED)?;
    ensure!(sum.1.finish().as_ref() == stated, "{DAMAGED}: its checksum does not match");
    Ok(())
}

/// Unpacks one part into `base`. It makes no links and replaces no file, so nothing lands outside.
pub fn unpack(
    input: &mut impl BufRead,
    base: &Path,
    belongs: impl Fn(&Path) -> bool,
) -> anyhow::Result<()> {
    let place = |path: &str| {
        let name = PathBuf::from(OsString::from_vec(percent_decode_str(path).collect()));
        let is_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside && belongs(&name), "it holds {name:?}, which no backup does");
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
            return Err(io::Error::other("the backup is damaged"));
        }
        buffer.resize(count as usize, 0);
        input.read_exact(&mut buffer)?;
        file.write_all_at(&buffer, start)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(fill: impl FnOnce(&mut dyn Write)) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut out = Summing::new(&mut bytes);
        write_header(&mut out, "node").unwrap();
        fill(&mut out);
        write_end(&mut out).unwrap();
        out.seal().unwrap();
        bytes
    }

    fn unpacked(mut bytes: &[u8]) -> anyhow::Result<tempfile::TempDir> {
        let (whole, dir) = (bytes, tempfile::tempdir()?);
        read_header(&mut bytes)?;
        verify(whole, whole.len() as u64)?;
        unpack(&mut bytes, dir.path(), |_| true).map(|()| dir)
    }

    #[test]
    fn holes_modes_and_odd_names_survive_and_links_are_left_out() {
        let source = tempfile::tempdir().unwrap();
        let name = Path::new("d").join(OsString::from_vec(b"a\n%41\xff".to_vec()));
        fs::create_dir_all(source.path().join("d/empty")).unwrap();
        let file = File::create_new(source.path().join(&name)).unwrap();
        let data = vec![7; EXTENT_BYTES as usize + 5];
        file.set_len(64 << 20).unwrap();
        file.write_all_at(&data, 9 << 20).unwrap();
        file.set_permissions(Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(source.path().join(&name), source.path().join("d/link"))
            .unwrap();

        let bytes = packed(|out| write_tree(out, source.path(), Path::new("d")).unwrap());
        let dir = unpacked(&bytes).unwrap();
        let [original, copy] = [&source, &dir].map(|dir| fs::read(dir.path().join(&name)).unwrap());
        let found = dir.path().join(&name).metadata().unwrap();
        assert!(original == copy && bytes.len() < 2 << 20 && found.blocks() * 512 < 2 << 20);
        assert_eq!(found.mode() & 0o777, 0o640);
        assert!(dir.path().join("d/empty").is_dir());
        assert!(dir.path().join("d/link").symlink_metadata().is_err());
    }

    #[test]
    fn what_cannot_be_restored_is_refused_with_its_cause() {
        let whole = packed(|_| ());
        unpacked(&whole).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            assert!(unpacked(&flipped).is_err() && unpacked(&whole[..at]).is_err(), "at {at}");
        }
        let outside =
            packed(|out| write_line(out, &Entry::Directory { path: "../x".into() }).unwrap());
        let newer = String::from_utf8_lossy(&whole).replacen(RELEASE, "999.0.0", 1);
        for (bytes, expected) in [
            (&outside[..], "which no backup does"),
            (newer.as_bytes(), "Blastwall 999.0.0, which is newer"),
            (b"blastwall-backup 2\n", "format 2"),
            (b"\x1f\x8b", "not a Blastwall backup"),
            (&whole[..whole.len() - 1], "incomplete"),
        ] {
            let message = unpacked(bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
