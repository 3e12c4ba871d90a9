//! A header that is set on every request to some hosts, whatever the guest sent.

use std::sync::{Arc, OnceLock};

use hyper::header::{HeaderName, HeaderValue};

use super::credential::is_credential;
use super::keyring::CLOSED_HEADERS;
use super::mask::Finder;
use super::{MAX_VALUE_BYTES, MIN_VALUE_BYTES};
use crate::egress::policy::Scope;

pub struct Added {
    pub(super) scope: Scope,
    pub(super) name: HeaderName,
    pub(super) value: HeaderValue,
    finder: OnceLock<Option<Arc<Finder>>>,
}

impl Added {
    /// The error does not quote the value.
    pub fn new(scope: Scope, name: &str, value: &str) -> Result<Self, String> {
        let name: HeaderName = name.parse().map_err(|_| "that is not a header's name")?;
        if CLOSED_HEADERS.contains(&name.as_str()) {
            return Err("it routes or frames a request, and cannot be set".into());
        }
        let fits = |value: &HeaderValue| value.len() <= MAX_VALUE_BYTES && value.to_str().is_ok();
        let mut value = value.trim().parse().ok().filter(fits).ok_or_else(|| {
            format!("its value must be at most {MAX_VALUE_BYTES} printable ASCII characters")
        })?;
        value.set_sensitive(true);
        Ok(Self { scope, name, value, finder: OnceLock::new() })
    }

    /// Only a credential is masked in answers, less a word such as `Bearer`. Any other value, such
    /// as a media type, may be there for good reason.
    pub(super) fn finder(&self) -> Option<Arc<Finder>> {
        let make = || {
            let token = self.value.to_str().ok()?.rsplit(' ').next()?;
            let is_secret = is_credential(&self.name) && token.len() >= MIN_VALUE_BYTES;
            is_secret.then(|| Arc::new(Finder::new(token)))
        };
        self.finder.get_or_init(make).clone()
    }
}
