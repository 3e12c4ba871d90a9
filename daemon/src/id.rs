//! Identifiers, random tokens and digests.

use std::fmt;
use std::str::FromStr;

use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A UUIDv7, written as 32 lower-case hex digits. Ids sort by age, and are safe as file names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(Uuid);

#[derive(Debug, thiserror::Error)]
#[error("an id is 32 lower-case hex digits")]
pub struct NotAnId;

impl Id {
    pub fn generate() -> Self {
        Self(Uuid::now_v7())
    }

    /// A new id that sorts after `last`, even if the clock has been set back since.
    pub fn after(last: Option<Self>) -> Self {
        let least = last.map_or(0, |last| last.0.as_u128().saturating_add(1));
        Self::generate().max(Self(Uuid::from_u128(least)))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Id {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        if text.len() != 32 || text.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Err(NotAnId);
        }
        Uuid::try_parse(text).map(Self).map_err(|_| NotAnId)
    }
}

impl TryFrom<String> for Id {
    type Error = NotAnId;

    fn try_from(text: String) -> Result<Self, NotAnId> {
        text.parse()
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel provides random bytes");
    bytes
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

pub fn sha256_file(path: &std::path::Path) -> std::io::Result<String> {
    use std::io::Read;
    let mut file = std::fs::File::open(path)?;
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; 1 << 18];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(digest.finish())),
            count => digest.update(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_can_follow_one_from_the_future() {
        let future: Id = "0fff0000000070008000000000000001".parse().unwrap();
        assert!(Id::after(Some(future)) > future && Id::after(None) < future);
    }

    #[test]
    fn only_the_written_form_parses() {
        let id = Id::generate();
        assert_eq!(id.to_string().parse::<Id>().unwrap(), id);
        for other in [&id.0.to_string(), &"A".repeat(32), "", "../../../../../../../../../etc/x"] {
            assert!(other.parse::<Id>().is_err(), "{other}");
        }
    }
}
