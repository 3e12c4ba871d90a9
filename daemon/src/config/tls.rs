//! `[tls]`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::ensure;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
    /// Default: the API's.
    pub preview_certificate_file: Option<PathBuf>,
    pub preview_key_file: Option<PathBuf>,
    /// Serves the API in the clear to this host's own clients, which know neither the name in the
    /// certificate nor its authority. Default: the port below the API's if that is free.
    pub local_listen: Option<SocketAddr>,
}

impl Tls {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.preview_certificate_file.is_some() == self.preview_key_file.is_some(),
            "[tls]: `preview_certificate_file` and `preview_key_file` go together"
        );
        ensure!(
            self.local_listen.is_none_or(|address| address.ip().is_loopback()),
            "[tls]: `local_listen` has no TLS, so it must be a loopback address"
        );
        Ok(())
    }
}
