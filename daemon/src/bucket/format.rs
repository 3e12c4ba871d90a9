//! An object: the line `blastwall-object 1`, and then one zstd frame.
//!
//! The frame holds an [archive](crate::snapshot::archive), and then the HMAC-SHA256 of the object's
//! name and that archive. So whoever can write to the bucket can destroy an object, but can neither
//! change one nor pass one off as another.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use ring::digest::SHA256_OUTPUT_LEN;
use ring::hmac;

use crate::snapshot::archive::{self, DAMAGED};

const MAGIC: &[u8] = b"blastwall-object 1\n";
/// A guest stands still while its pause is compressed.
const LEVEL: i32 = 1;

/// Signs what passes through it.
struct Signing<T>(T, hmac::Context);

impl<T> Signing<T> {
    fn new(inner: T, key: &hmac::Key, name: &str) -> Self {
        let mut context = hmac::Context::with_key(key);
        context.update(format!("{name}\n").as_bytes());
        Self(inner, context)
    }
}

impl<W: Write> Write for Signing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl<R: Read> Read for Signing<BufReader<R>> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }
}

impl<R: Read> BufRead for Signing<BufReader<R>> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.1.update(&self.0.buffer()[..count]);
        self.0.consume(count);
    }
}

/// `fill` writes the archive's entries.
pub fn write(
    mut out: impl Write,
    (key, name): (&hmac::Key, &str),
    fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    out.write_all(MAGIC)?;
    let mut signing = Signing::new(zstd::Encoder::new(out, LEVEL)?, key, name);
    fill(&mut signing)?;
    archive::write_end(&mut signing)?;
    let Signing(mut frame, context) = signing;
    frame.write_all(context.sign().as_ref())?;
    Ok(frame.finish()?.flush()?)
}

/// Unpacks it into `dir`, whose contents must not be used unless this succeeds.
pub fn read(
    mut input: impl Read,
    (key, name): (&hmac::Key, &str),
    dir: &Path,
) -> anyhow::Result<()> {
    let mut first = [0; MAGIC.len()];
    input.read_exact(&mut first).context(DAMAGED)?;
    ensure!(first == MAGIC, "it is damaged, or from a newer release of Blastwall");
    let mut signing = Signing::new(BufReader::new(zstd::Decoder::new(input)?), key, name);
    archive::unpack(&mut signing, dir, |_| true)?;
    let (Signing(mut frame, context), mut stated) = (signing, [0; SHA256_OUTPUT_LEN]);
    frame.read_exact(&mut stated).context(DAMAGED)?;
    ensure!(context.sign().as_ref() == stated, "its checksum does not match");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn an_object_is_small_and_opens_only_whole_under_its_own_name_and_key() {
        let [key, other] = [b"one", b"two"].map(|key| hmac::Key::new(hmac::HMAC_SHA256, key));
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 30).unwrap();
        file.write_all_at(&[7; 1 << 16], 5 << 20).unwrap();
        let mut object = Vec::new();
        let fill = |out: &mut dyn Write| Ok(archive::write_file(out, Path::new("f"), &file)?);
        write(&mut object, (&key, "a"), fill).unwrap();
        assert!(object.len() < 1024, "{}", object.len());

        let open = |object: &[u8], key, name| {
            let dir = tempfile::tempdir().unwrap();
            read(object, (key, name), dir.path()).map(|()| dir.path().join("f").metadata().unwrap())
        };
        let copy = open(&object, &key, "a").unwrap();
        assert!(copy.len() == 1 << 30 && copy.blocks() * 512 < 1 << 20);
        assert!(open(&object, &key, "b").is_err() && open(&object, &other, "a").is_err());
        for at in 0..object.len() {
            assert!(open(&object[..at], &key, "a").is_err(), "cut at {at}");
        }
        let middle = object.len() / 2;
        object[middle] ^= 1;
        assert!(open(&object, &key, "a").is_err());
    }
}
