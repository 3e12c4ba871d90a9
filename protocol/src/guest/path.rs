//! A path in a guest: any bytes, carried in JSON as percent-escaped text.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct GuestPath(pub Vec<u8>);

impl GuestPath {
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().as_os_str().as_bytes().to_vec())
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl From<String> for GuestPath {
    fn from(escaped: String) -> Self {
        Self(percent_decode_str(&escaped).collect())
    }
}

impl From<GuestPath> for String {
    fn from(path: GuestPath) -> Self {
        percent_encode(&path.0, ESCAPED).to_string()
    }
}

impl fmt::Display for GuestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_bytes_survive_json(bytes: Vec<u8>) {
            let json = serde_json::to_string(&GuestPath(bytes.clone())).unwrap();
            assert_eq!(serde_json::from_str::<GuestPath>(&json).unwrap().0, bytes);
        }
    }
}
