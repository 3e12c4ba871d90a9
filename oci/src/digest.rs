//! Content addresses. A parsed digest is safe as a file name and in a URL.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::quote;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

/// The length of `sha256:` and of `sha512:`.
const PREFIX: usize = 7;

impl Digest {
    pub fn sha256(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::sha256();
        hasher.update(bytes);
        hasher.finish()
    }

    pub fn hex(&self) -> &str {
        &self.0[PREFIX..]
    }

    pub(crate) fn algorithm(&self) -> &str {
        &self.0[..PREFIX - 1]
    }

    /// A hasher whose result can be compared with this digest.
    pub(crate) fn hasher(&self) -> Hasher {
        match self.algorithm() {
            "sha512" => Hasher { name: "sha512", context: Context::new(&SHA512) },
            _ => Hasher::sha256(),
        }
    }

    pub(crate) fn confirm(&self, found: &Self, what: &str) -> Result<()> {
        if self != found {
            return Err(Error::WrongDigest(format!(
                "{what} has the wrong digest: expected {self}, found {found}"
            )));
        }
        Ok(())
    }

    pub(crate) fn verify(&self, bytes: &[u8], what: &str) -> Result<()> {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        self.confirm(&hasher.finish(), what)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_hex = |hex: &str, length| {
            hex.len() == length && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        match text.split_once(':') {
            Some(("sha256", hex)) if is_hex(hex, 64) => Ok(Self(text.into())),
            Some(("sha512", hex)) if is_hex(hex, 128) => Ok(Self(text.into())),
            _ => Err(Error::BadReference(format!(
                "{} is not a digest: expected `sha256:` and 64 lower-case hex digits, or `sha512:` and 128",
                quote(text)
            ))),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub(crate) struct Hasher {
    name: &'static str,
    context: Context,
}

impl Hasher {
    pub(crate) fn sha256() -> Self {
        Self { name: "sha256", context: Context::new(&SHA256) }
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    pub(crate) fn finish(self) -> Digest {
        Digest(format!("{}:{}", self.name, hex::encode(self.context.finish())))
    }

    /// Hashes the rest of `input`, and asks `proceed` before each read.
    pub(crate) fn consume(
        mut self,
        mut input: impl Read,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<Digest> {
        let mut buffer = vec![0; 128 << 10];
        loop {
            proceed()?;
            match input.read(&mut buffer) {
                Ok(0) => return Ok(self.finish()),
                Ok(count) => self.update(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.downcast().unwrap_or_else(Error::Io)),
            }
        }
    }
}
