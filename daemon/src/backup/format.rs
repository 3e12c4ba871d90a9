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
//! Each of the two parts is an [archive](crate::snapshot::archive).

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, bail, ensure};
use chrono::{DateTime, Utc};
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use serde::{Deserialize, Serialize};

use crate::snapshot::archive::{DAMAGED, read_line, write_line};

const MAGIC: &str = "blastwall-backup ";
const VERSION: u32 = 1;
const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// Of the program that wrote it.
    pub release: String,
    pub created_at: DateTime<Utc>,
    /// What the database calls the host that its records belong to.
    pub node: String,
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

pub fn write_header(out: &mut dyn Write, node: &str) -> io::Result<()> {
    writeln!(out, "{MAGIC}{VERSION}")?;
    write_line(out, &Header { release: RELEASE.into(), created_at: Utc::now(), node: node.into() })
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

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::fs::{self, File, Permissions};
    use std::os::unix::ffi::OsStringExt;
    use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
    use std::path::Path;

    use super::*;
    use crate::snapshot::archive::{EXTENT_BYTES, unpack, write_end, write_tree};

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
        let outside = packed(|out| {
            write_line(out, &serde_json::json!({"directory": {"path": "../x"}})).unwrap()
        });
        let newer = String::from_utf8_lossy(&whole).replacen(RELEASE, "999.0.0", 1);
        for (bytes, expected) in [
            (&outside[..], "which does not belong there"),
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
