//! The listeners' certificates. Root reads the files, and the API process serves with them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

use crate::config::Tls;
use crate::trust::tidy_pem;

/// What `[tls]` names, for the API and for previews.
#[derive(Serialize, Deserialize)]
pub struct Pems {
    api: Pair,
    previews: Option<Pair>,
}

#[derive(Serialize, Deserialize)]
struct Pair {
    chain: Pem,
    key: Pem,
}

#[derive(Serialize, Deserialize)]
struct Pem {
    /// The setting and the path, for messages.
    origin: String,
    text: String,
}

impl Pems {
    pub fn read(tls: &Tls) -> anyhow::Result<Self> {
        let pair = |prefix: &str, chain: &Path, key: &Path| {
            anyhow::Ok(Pair {
                chain: Pem::read(&format!("{prefix}certificate_file"), chain)?,
                key: Pem::read(&format!("{prefix}key_file"), key)?,
            })
        };
        let previews = tls.preview_certificate_file.as_deref().zip(tls.preview_key_file.as_deref());
        Ok(Self {
            api: pair("", &tls.certificate_file, &tls.key_file)?,
            previews: previews.map(|(chain, key)| pair("preview_", chain, key)).transpose()?,
        })
    }

    /// For the API, and for previews.
    pub fn servers(&self) -> anyhow::Result<[Arc<ServerConfig>; 2]> {
        Ok([self.api.server()?, self.previews.as_ref().unwrap_or(&self.api).server()?])
    }
}

impl Pem {
    fn read(key: &str, path: &Path) -> anyhow::Result<Self> {
        let origin = format!("`tls.{key}` ({})", path.display());
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {origin}"))?;
        Ok(Self { origin, text: tidy_pem(&bytes) })
    }
}

impl Pair {
    fn server(&self) -> anyhow::Result<Arc<ServerConfig>> {
        let (chain_file, key_file) = (&self.chain.origin, &self.key.origin);
        let chain: Vec<_> = CertificateDer::pem_slice_iter(self.chain.text.as_bytes())
            .collect::<Result<_, _>>()
            .with_context(|| format!("the PEM in {chain_file} is damaged"))?;
        ensure!(!chain.is_empty(), "{chain_file} holds no certificate as PEM text in UTF-8");
        ensure!(!self.key.text.contains("ENCRYPTED"), "{key_file} is locked with a passphrase");
        // The parser's own error may quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(self.key.text.as_bytes())
            .map_err(|_| anyhow!("{key_file} holds no private key as PEM text in UTF-8"))?;
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no peer requires")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    anyhow!("{key_file} is not the key of the first certificate in {chain_file}")
                }
                error => anyhow!("cannot serve {chain_file} with {key_file}: {error}"),
            })?;
        server.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(server))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trust::Authority;

    #[test]
    fn files_are_taken_as_people_save_them_and_mistakes_are_named() {
        let [own, other] = ["a", "b"].map(|name| Authority::generate(name).unwrap());
        let server = |chain: &str, key: &str| {
            let pem = |origin: &str, text: &str| Pem {
                origin: origin.into(),
                text: tidy_pem(text.as_bytes()),
            };
            Pair { chain: pem("CHAIN", chain), key: pem("KEY", key) }.server()
        };
        let both = format!("\u{feff}{}{}", own.key_pem, own.certificate_pem).replace('\n', " \r\n");
        server(&both, &both).unwrap();
        for (chain, key, expected) in [
            (&own.certificate_pem, &other.key_pem, "KEY is not the key of"),
            (&own.key_pem, &own.key_pem, "CHAIN holds no certificate"),
            (&own.certificate_pem, &own.certificate_pem, "KEY holds no private key"),
        ] {
            let message = server(chain, key).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
