//! Seals what the store must not hold in the clear, under the master key.

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::hmac;

/// Names the format: a random nonce, then ChaCha20-Poly1305's output, in base64.
const PREFIX: &str = "v1:";

pub struct Vault(LessSafeKey, hmac::Key);

impl Vault {
    pub fn new(master_key: &str) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"blastwall").extract(master_key.as_bytes());
        let key = secret.expand(&[b"vault"], &CHACHA20_POLY1305).expect("HKDF can make 32 bytes");
        let signing =
            secret.expand(&[b"derive"], hmac::HMAC_SHA256).expect("HKDF can make 32 bytes");
        Self(LessSafeKey::new(UnboundKey::from(key)), signing.into())
    }

    /// 32 bytes that only this key gives for this text.
    pub fn derive(&self, text: &str) -> Vec<u8> {
        hmac::sign(&self.1, text.as_bytes()).as_ref().to_vec()
    }

    /// The result opens only for the same `purpose`, so one row cannot be passed off as another.
    pub fn seal(&self, purpose: &str, plain: &str) -> String {
        let (nonce, mut bytes) = (crate::id::random::<NONCE_LEN>(), plain.as_bytes().to_vec());
        self.0
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(purpose),
                &mut bytes,
            )
            .expect("the text is far below the cipher's limit");
        format!("{PREFIX}{}", BASE64_STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    pub fn open(&self, purpose: &str, sealed: &str) -> anyhow::Result<String> {
        let mut bytes = BASE64_STANDARD
            .decode(sealed.strip_prefix(PREFIX).context("unknown sealed format")?)?;
        let (nonce, rest) = bytes.split_first_chunk_mut().context("sealed text is too short")?;
        let plain =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), rest);
        let plain = plain
            .map_err(|_| anyhow!("master.key is not the key that this database was sealed with"))?;
        Ok(std::str::from_utf8(plain)?.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_purpose_open_it() {
        let sealed = Vault::new("key").seal("one", "plain text");
        assert_eq!(Vault::new("key").open("one", &sealed).unwrap(), "plain text");
        assert!(Vault::new("key").open("two", &sealed).is_err());
        assert!(Vault::new("other").open("one", &sealed).is_err());
    }
}
