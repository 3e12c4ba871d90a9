//! The certificates that guests are shown in the place of a server's.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{Datelike, TimeDelta, Utc};
use parking_lot::Mutex;
use rcgen::{
    CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::{CertifiedKey, SigningKey};
use tokio::time::Instant;

use super::name::Host;

pub const MAX_LEAVES: usize = 1024;
/// How long a leaf is served, and counts against the cap.
pub const KEPT: Duration = Duration::from_secs(3600);
/// In both directions, since the clock of a guest that was restored can be far off.
const VALIDITY: TimeDelta = TimeDelta::days(30);
/// RFC 5280, appendix A.
const MAX_COMMON_NAME: usize = 64;

/// Signs leaves, which all have one key that exists only in this process.
pub struct Mint {
    issuer: Issuer<'static, KeyPair>,
    key: KeyPair,
    signer: Arc<dyn SigningKey>,
}

impl Mint {
    pub fn new(
        certificate_pem: &str,
        key_pem: &str,
        provider: &CryptoProvider,
    ) -> anyhow::Result<Mint> {
        let issuer = Issuer::from_ca_cert_pem(certificate_pem, KeyPair::from_pem(key_pem)?)?;
        let key = KeyPair::generate()?;
        let der = PrivatePkcs8KeyDer::from(key.serialize_der());
        Ok(Mint { issuer, key, signer: provider.key_provider.load_private_key(der.into())? })
    }

    fn sign(&self, host: &str) -> Result<CertifiedKey, rcgen::Error> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        let common_name = if host.len() <= MAX_COMMON_NAME { host } else { "Blastwall" };
        params.distinguished_name.push(DnType::CommonName, common_name);
        // This also writes the subject's key identifier.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The default is a hash of the key, and NSS refuses two certificates with one serial.
        params.serial_number = Some(uuid::Uuid::now_v7().as_bytes().to_vec().into());
        [params.not_before, params.not_after] = [Utc::now() - VALIDITY, Utc::now() + VALIDITY]
            .map(|day| rcgen::date_time_ymd(day.year(), day.month() as u8, day.day() as u8));
        let leaf = params.signed_by(&self.key, &self.issuer)?;
        Ok(CertifiedKey::new(vec![leaf.der().clone()], self.signer.clone()))
    }
}

/// One sandbox's leaves.
#[derive(Default)]
pub struct Leaves(Mutex<HashMap<String, (Instant, Arc<CertifiedKey>)>>);

impl Leaves {
    /// `None` when the sandbox has had its share.
    pub fn get(&self, host: &Host, mint: &Mint) -> Result<Option<Arc<CertifiedKey>>, rcgen::Error> {
        let (host, mut leaves) = (host.to_string(), self.0.lock());
        if let Some((_, leaf)) = leaves.get(&host).filter(|(made, _)| made.elapsed() < KEPT) {
            return Ok(Some(leaf.clone()));
        }
        leaves.retain(|_, (made, _)| made.elapsed() < KEPT);
        if leaves.len() >= MAX_LEAVES {
            return Ok(None);
        }
        let leaf = Arc::new(mint.sign(&host)?);
        leaves.insert(host, (Instant::now(), leaf.clone()));
        Ok(Some(leaf))
    }
}
