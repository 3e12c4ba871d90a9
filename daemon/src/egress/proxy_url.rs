//! The upstream proxy's URL, as the operator wrote it. No error here quotes any part of it.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use super::name::{Host, Name};
use super::policy::rule::trim;

/// May hold a password, so it is never shown.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct ProxyUrl(String);

impl fmt::Debug for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProxyUrl(..)")
    }
}

impl ProxyUrl {
    /// The host, the port, and the value for `Proxy-Authorization`.
    pub(super) fn parse(&self) -> anyhow::Result<(Host, u16, Option<HeaderValue>)> {
        let text = trim(&self.0);
        let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let encode = "percent-encode any `/`, `?` or `#` in the password";
        let url = Url::parse(&text).map_err(|error| anyhow!("{error} ({encode})"))?;
        ensure!(url.scheme() == "http", "the daemon speaks only plain HTTP to a proxy");
        let bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
        ensure!(bare, "nothing may follow the port ({encode})");
        let host = match url.host().context("it has no host")? {
            url::Host::Domain(name) => {
                Host::Name(Name::parse(name).ok().context("its host is no name")?)
            }
            url::Host::Ipv4(address) => Host::Literal(IpAddr::V4(address)),
            url::Host::Ipv6(address) => Host::Literal(IpAddr::V6(address)),
        };
        let port = url.port().unwrap_or(80);
        ensure!(port != 0, "0 is not a port");
        if url.username().is_empty() && url.password().is_none() {
            return Ok((host, port, None));
        }
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let pair: Vec<u8> = percent_decode_str(&pair).collect();
        let mut credentials =
            HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)))?;
        credentials.set_sensitive(true);
        Ok((host, port, Some(credentials)))
    }
}
