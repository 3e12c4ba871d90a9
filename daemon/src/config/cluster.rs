//! `database_url`, `[cluster]` and `[storage]`.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};
use blastwall_protocol::rest::SecretValue;
use serde::Deserialize;
use url::Url;

use super::Config;

const LEASE_SECONDS: std::ops::RangeInclusive<u64> = 10..=3600;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// For the other nodes.
    pub listen: SocketAddr,
    /// The host or address at which they find that, with its port if that differs.
    pub advertise: Option<String>,
    /// Default: the host's name.
    pub name: Option<String>,
    pub lease_seconds: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// `s3://BUCKET`, or `s3://BUCKET/PREFIX`.
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<SecretValue>,
    /// For the local copies of what nothing on this node is using.
    pub cache_mib: u32,
    /// How long an object that nothing names is kept.
    pub collect_after_seconds: u32,
}

impl Default for Cluster {
    fn default() -> Self {
        let listen = (Ipv4Addr::UNSPECIFIED, 7430).into();
        Self { listen, advertise: None, name: None, lease_seconds: 60 }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            url: String::new(),
            endpoint: None,
            region: None,
            access_key_id: None,
            secret_access_key: None,
            cache_mib: 20 * 1024,
            collect_after_seconds: 3600,
        }
    }
}

impl Cluster {
    pub fn name(&self) -> String {
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        self.name.clone().unwrap_or_else(host).trim().to_ascii_lowercase()
    }

    /// `HOST:PORT`, for a node whose link listens on `port`.
    pub fn address(&self, port: u16) -> anyhow::Result<String> {
        let Some(text) = self.advertise.as_deref().map(str::trim) else {
            ensure!(
                !self.listen.ip().is_unspecified(),
                "[cluster]: set `advertise` to the address at which other nodes reach this one"
            );
            return Ok(SocketAddr::new(self.listen.ip(), port).to_string());
        };
        if let Ok(ip) = text.parse() {
            return Ok(SocketAddr::new(ip, port).to_string());
        }
        let url = Url::parse(&format!("link://{text}")).ok();
        let url = url.filter(|url| url.has_host() && url.path().is_empty());
        let url = url.with_context(|| {
            format!("[cluster]: `advertise` must be HOST or HOST:PORT, not `{text}`")
        })?;
        Ok(format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(port)))
    }

    fn check(&self) -> anyhow::Result<()> {
        let (name, (least, most)) = (self.name(), LEASE_SECONDS.into_inner());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        ensure!(
            (1..=253).contains(&name.len()) && name.bytes().all(is_plain),
            "[cluster]: `name` must be 1 to 253 letters, digits, `.`, `_` or `-`, not `{name}`"
        );
        ensure!(
            LEASE_SECONDS.contains(&self.lease_seconds),
            "[cluster]: `lease_seconds` must be from {least} to {most}"
        );
        Ok(())
    }
}

impl Storage {
    /// The bucket, and the prefix in it.
    pub fn place(&self) -> anyhow::Result<(String, String)> {
        let url = Url::parse(self.url.trim()).ok().filter(|url| url.scheme() == "s3");
        let place = url.and_then(|url| Some((url.host_str()?.into(), url.path().into())));
        place.context("[storage]: `url` must be like `s3://BUCKET` or `s3://BUCKET/PREFIX`")
    }

    fn check(&self) -> anyhow::Result<()> {
        self.place()?;
        if let Some(endpoint) = &self.endpoint {
            super::web_url(endpoint).context("[storage]: `endpoint`")?;
        }
        ensure!(
            self.access_key_id.is_some() == self.secret_access_key.is_some(),
            "[storage]: `access_key_id` and `secret_access_key` go together"
        );
        ensure!(self.collect_after_seconds > 0, "[storage]: `collect_after_seconds` cannot be 0");
        Ok(())
    }
}

impl Config {
    /// No message shows it, since it may hold a password.
    pub fn database_url(&self) -> anyhow::Result<Option<Url>> {
        let parse = |text: &SecretValue| {
            let url = Url::parse(text.0.trim()).ok();
            url.filter(|url| matches!(url.scheme(), "postgres" | "postgresql"))
                .context("`database_url` must be like `postgres://USER:PASSWORD@HOST/DATABASE`")
        };
        self.database_url.as_ref().map(parse).transpose()
    }

    pub(super) fn check_cluster(&self) -> anyhow::Result<()> {
        self.database_url()?;
        ensure!(self.database_connections >= 4, "`database_connections` must be at least 4");
        self.storage.as_ref().map_or(Ok(()), Storage::check)?;
        self.cluster.as_ref().map_or(Ok(()), Cluster::check)
    }

    /// Apart from `check`, since a variable may give what a file lacks.
    pub fn check_cluster_is_whole(&self) -> anyhow::Result<()> {
        let (cluster, storage) = (self.cluster.is_some(), self.storage.is_some());
        ensure!(cluster == storage, "[cluster] and [storage] go together");
        ensure!(!cluster || self.database_url.is_some(), "[cluster] needs `database_url`");
        self.cluster.iter().try_for_each(|cluster| cluster.address(0).map(drop))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_address_takes_the_listeners_port_unless_it_has_one() {
        let address = |text: &str| {
            Cluster { advertise: Some(text.into()), ..Cluster::default() }.address(7430).ok()
        };
        for (text, expected) in [
            (" 192.0.2.7 ", "192.0.2.7:7430"),
            ("2001:db8::7", "[2001:db8::7]:7430"),
            ("[2001:db8::7]:9", "[2001:db8::7]:9"),
            ("a.example.com:9", "a.example.com:9"),
        ] {
            assert_eq!(address(text).as_deref(), Some(expected));
        }
        for text in ["", "https://a.example.com", "a.example.com:x"] {
            assert_eq!(address(text), None, "{text}");
        }
        assert!(Cluster::default().address(7430).is_err());
    }
}
