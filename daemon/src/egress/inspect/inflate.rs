//! Undoes a content coding in pieces of bounded size, however well the body was compressed.

use std::io::{self, Write};
use std::mem;

use bytes::{Buf, Bytes};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::header::CONTENT_ENCODING;

/// A piece is cut once it has this size. The decoder's own buffers can add 96 KiB.
const PIECE_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    Identity,
    Gzip,
    Deflate,
    /// An unknown one, or several.
    Other,
}

impl Coding {
    pub fn of(headers: &HeaderMap) -> Coding {
        let values = headers.get_all(CONTENT_ENCODING).iter();
        let mut codings = values
            .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
            .map(|coding| coding.trim_ascii().to_ascii_lowercase())
            .filter(|coding| !coding.is_empty() && coding != b"identity");
        match (codings.next().as_deref(), codings.next()) {
            (None, _) => Coding::Identity,
            (Some(b"gzip" | b"x-gzip"), None) => Coding::Gzip,
            (Some(b"deflate"), None) => Coding::Deflate,
            _ => Coding::Other,
        }
    }
}

pub enum Inflater {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Inflater {
    pub fn gzip() -> Inflater {
        Inflater::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))
    }

    pub fn deflate() -> Inflater {
        Inflater::Deflate(Box::new(ZlibDecoder::new(Vec::new())))
    }

    /// Takes at least one byte off `input`, if it has any, and gives all that the bytes taken hold.
    pub fn piece(&mut self, input: &mut impl Buf) -> io::Result<Bytes> {
        while input.has_remaining() && self.output().len() < PIECE_BYTES {
            match self.decoder().write(input.chunk())? {
                0 => return Err(io::Error::other("bytes follow the end of the compressed data")),
                taken => input.advance(taken),
            }
        }
        self.decoder().flush()?;
        Ok(mem::take(self.output()).into())
    }

    /// Fails if the data stopped short, or does not match its checksum.
    pub fn finish(&mut self) -> io::Result<()> {
        match self {
            Inflater::Gzip(decoder) => decoder.try_finish(),
            Inflater::Deflate(decoder) => decoder.try_finish(),
        }
    }

    fn decoder(&mut self) -> &mut dyn Write {
        match self {
            Inflater::Gzip(decoder) => decoder,
            Inflater::Deflate(decoder) => decoder,
        }
    }

    fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Inflater::Gzip(decoder) => decoder.get_mut(),
            Inflater::Deflate(decoder) => decoder.get_mut(),
        }
    }
}
