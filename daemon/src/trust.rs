//! The certificates that guests trust: the host's, the operator's, and the installation's own CA.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{Datelike, Utc};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::store::Store;
use crate::vault::Vault;

const SETTING: &str = "certificate_authority";

/// One per installation, sealed in the store. Guests trust it from their first boot, because a
/// server that runs in a snapshot does not read its trust store again.
#[derive(Serialize, Deserialize)]
pub struct Authority {
    pub certificate_pem: String,
    pub key_pem: String,
}

impl Authority {
    pub async fn open(store: &Store, vault: &Vault, installation: &str) -> anyhow::Result<Self> {
        Self::sealed_as(SETTING, store, vault, installation).await
    }

    /// One that is stored under the name `setting`.
    pub async fn sealed_as(
        setting: &str,
        store: &Store,
        vault: &Vault,
        name: &str,
    ) -> anyhow::Result<Self> {
        let make = || Ok(vault.seal(setting, &serde_json::to_string(&Self::generate(name)?)?));
        Ok(serde_json::from_str(&vault.open(setting, &store.setting(setting, make).await?)?)?)
    }

    pub fn generate(installation: &str) -> anyhow::Result<Self> {
        let (mut params, year) = (CertificateParams::default(), Utc::now().year());
        params.distinguished_name.push(DnType::CommonName, format!("Blastwall CA {installation}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = rcgen::date_time_ymd(year - 1, 1, 1);
        params.not_after = rcgen::date_time_ymd(year + 20, 1, 1);
        let key = KeyPair::generate()?;
        Ok(Self { certificate_pem: params.self_signed(&key)?.pem(), key_pem: key.serialize_pem() })
    }
}

/// The host's roots and those in `ca_files`, in a fixed order.
pub fn host_roots(ca_files: &[PathBuf]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let native = rustls_native_certs::load_native_certs().certs;
    let mut roots: BTreeSet<_> = native.iter().map(|root| root.to_vec()).collect();
    for path in ca_files {
        let found =
            std::fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| parse(&bytes));
        roots.extend(
            found.with_context(|| format!("`egress.ca_files`: cannot use {}", path.display()))?,
        );
    }
    Ok(roots.into_iter().map(CertificateDer::from).collect())
}

/// PEM as people save it, or one certificate in DER.
fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Vec<u8>>> {
    let is_root = |der: &[u8]| rustls::RootCertStore::empty().add(der.into()).is_ok();
    if is_root(bytes) {
        return Ok(vec![bytes.to_vec()]);
    }
    let text = tidy_pem(bytes);
    let found =
        CertificateDer::pem_slice_iter(text.as_bytes()).map(|der| der.map(|der| der.to_vec()));
    let found: Vec<_> = found.collect::<Result<_, _>>().context("its PEM is damaged")?;
    ensure!(!found.is_empty(), "it holds no certificate, as PEM text in UTF-8 or as DER");
    ensure!(found.iter().all(|der| is_root(der)), "one of its certificates is damaged");
    Ok(found)
}

/// Without a byte order mark, carriage returns or stray spaces.
pub fn tidy_pem(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text.lines().flat_map(|line| [line.trim_start_matches('\u{feff}').trim(), "\n"]).collect()
}

pub fn guest_bundle(roots: &[CertificateDer<'_>], authority: &Authority) -> String {
    let mut pem = String::new();
    for root in roots {
        pem += "-----BEGIN CERTIFICATE-----\n";
        pem.extend(root.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n"));
        pem += "-----END CERTIFICATE-----\n";
    }
    pem + &authority.certificate_pem
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_reads_the_same_however_it_was_saved() {
        let authority = Authority::generate("test").unwrap();
        let der = parse(authority.certificate_pem.as_bytes()).unwrap();
        let windows = format!("\u{feff}{}", authority.certificate_pem.replace('\n', " \r\n  "));
        assert_eq!(parse(windows.as_bytes()).unwrap(), der);
        assert_eq!(parse(&der[0]).unwrap(), der);
        let bundle = guest_bundle(&[der[0].clone().into()], &authority);
        assert_eq!(parse(bundle.as_bytes()).unwrap(), [der[0].clone(), der[0].clone()]);
        assert!(
            parse(authority.key_pem.as_bytes()).unwrap_err().to_string().contains("no certificate")
        );
    }
}
