//! The CLI is a program and no library, so its unpacker is compiled here from the same source, with
//! stand-ins for the little that it uses of the rest.

/// The unpacker's own tests need it.
#[cfg(test)]
#[path = "../../../../cli/src/transfer/pack.rs"]
mod pack;
#[allow(dead_code, reason = "only whole archives are fuzzed")]
#[path = "../../../../cli/src/transfer/unpack.rs"]
pub mod unpack;

const PERMISSIONS: u32 = 0o777;

pub mod client {
    pub fn random_token() -> std::io::Result<&'static str> {
        Ok("partial")
    }
}

pub mod console {
    pub fn note(_kind: &str, _text: impl AsRef<str>) {}
}
