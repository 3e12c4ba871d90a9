//! What the daemon records, and where it sends it.

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;

use anyhow::{Context, ensure};
use blastwall_protocol::rest::SecretValue;
use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use url::Url;

use crate::limits;

const DAY_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub retention_seconds: u64,
    /// Past this, a tenant's oldest entries go early.
    pub max_entries_per_tenant: u64,
    pub usage_retention_seconds: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traces {
    /// An OTLP/HTTP collector. Without one, there are no traces.
    pub endpoint: Option<String>,
    pub headers: BTreeMap<String, SecretValue>,
    /// Of the requests that bring no `traceparent`.
    pub sample_ratio: f64,
    pub service_name: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookTarget {
    name: Option<String>,
    /// Its path often holds a token.
    pub url: SecretValue,
    pub secret: SecretValue,
    #[serde(default = "lifecycle")]
    pub types: Vec<TypePattern>,
    /// Default: all.
    pub tenants: Option<Vec<String>>,
    /// An entry that is older than this gets no further attempt.
    #[serde(default = "three_days")]
    pub give_up_seconds: u64,
}

/// A type of audit entry, or with `*` at its end, all that start so.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum TypePattern {
    Exact(String),
    Prefix(String),
}

fn lifecycle() -> Vec<TypePattern> {
    ["sandbox.", "run.", "build."].map(|prefix| TypePattern::Prefix(prefix.into())).into()
}

fn three_days() -> u64 {
    3 * DAY_SECONDS
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            retention_seconds: 90 * DAY_SECONDS,
            max_entries_per_tenant: 5_000_000,
            usage_retention_seconds: 400 * DAY_SECONDS,
        }
    }
}

impl Default for Traces {
    fn default() -> Self {
        let service_name = "blastwall".into();
        Self { endpoint: None, headers: BTreeMap::new(), sample_ratio: 1.0, service_name }
    }
}

impl Traces {
    /// A collector's bare address stands for its usual path.
    pub fn url(&self) -> anyhow::Result<Option<Url>> {
        let Some(endpoint) = &self.endpoint else { return Ok(None) };
        let mut url = web_url(endpoint).context("[traces]: `endpoint`")?;
        if url.path() == "/" {
            url.set_path("/v1/traces");
        }
        Ok(Some(url))
    }
}

impl WebhookTarget {
    /// Its place in the log is kept under this name.
    pub fn name(&self) -> String {
        let from_url = || crate::id::sha256(self.url.0.trim().as_bytes())[..8].into();
        self.name.as_ref().map_or_else(from_url, |name| name.trim().into())
    }

    pub fn wants(&self, tenant: &str, kind: &str) -> bool {
        self.types.iter().any(|pattern| pattern.matches(kind))
            && self.tenants.as_ref().is_none_or(|all| all.iter().any(|one| one.trim() == tenant))
    }

    fn check(&self) -> anyhow::Result<()> {
        web_url(&self.url.0).context("`url`")?;
        webhook_key(&self.secret).context("`secret`")?;
        ensure!(!self.name().is_empty(), "`name` is empty");
        ensure!(!self.types.is_empty(), "`types` is empty; `[\"*\"]` means all");
        ensure!(self.tenants != Some(Vec::new()), "`tenants` is empty; leave it out to mean all");
        Ok(())
    }
}

impl TypePattern {
    const FAMILIES: [&str; 12] = [
        "request",
        "refused",
        "sandbox",
        "command",
        "approval",
        "violation",
        "preview",
        "run",
        "build",
        "tenant",
        "daemon",
        "audit",
    ];

    pub fn matches(&self, kind: &str) -> bool {
        match self {
            Self::Exact(name) => kind == name,
            Self::Prefix(prefix) => kind.starts_with(prefix),
        }
    }
}

impl FromStr for TypePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (family, name) = text.split_once('.').unwrap_or((&text, "*"));
        let stem = name.strip_suffix('*');
        let is_word = |word: &str| word.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        if text == "*" {
            Ok(Self::Prefix(String::new()))
        } else if Self::FAMILIES.contains(&family) && is_word(stem.unwrap_or(name)) {
            let prefix = stem.map(|stem| Self::Prefix(format!("{family}.{stem}")));
            Ok(prefix.unwrap_or_else(|| Self::Exact(text.clone())))
        } else {
            let (shown, families) = (text.escape_debug().take(80), Self::FAMILIES.join(", "));
            let shown: String = shown.collect();
            Err(format!(
                "\"{shown}\" is not like `sandbox.ended` or `sandbox.*`; types start with {families}"
            ))
        }
    }
}

impl TryFrom<String> for TypePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

pub fn web_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("it is not an http or https URL")?;
    ensure!(url.username().is_empty() && url.password().is_none(), "it takes no user or password");
    Ok(url)
}

/// The bytes that a webhook's secret stands for.
pub fn webhook_key(secret: &SecretValue) -> anyhow::Result<Vec<u8>> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    const LEAST_BYTES: usize = 16;
    let secret = secret.0.trim();
    let key = match secret.strip_prefix("whsec_") {
        None => secret.into(),
        Some(encoded) => {
            BASE64_STANDARD.decode(encoded).ok().context("what follows `whsec_` is not base64")?
        }
    };
    ensure!(key.len() >= LEAST_BYTES, "it needs at least {LEAST_BYTES} bytes");
    Ok(key)
}

pub(super) fn check(config: &super::Config) -> anyhow::Result<()> {
    let (audit, traces) = (&config.audit, &config.traces);
    for (key, value) in [
        ("retention_seconds", audit.retention_seconds),
        ("max_entries_per_tenant", audit.max_entries_per_tenant),
        ("usage_retention_seconds", audit.usage_retention_seconds),
    ] {
        let most = u64::from(u32::MAX);
        ensure!((1..=most).contains(&value), "[audit]: `{key}` must be from 1 to {most}");
    }
    traces.url()?;
    let is_ratio = (0.0..=1.0).contains(&traces.sample_ratio);
    ensure!(is_ratio, "[traces]: `sample_ratio` must be from 0 to 1");
    for (name, value) in &traces.headers {
        let fits = HeaderName::from_str(name).is_ok() && HeaderValue::from_str(&value.0).is_ok();
        ensure!(fits, "[traces]: `headers`: {name:?} or its value cannot be sent as a header");
    }
    let most = limits::WEBHOOKS;
    ensure!(config.webhooks.len() <= most, "there are more than {most} [[webhooks]]");
    let mut names = HashSet::new();
    for (number, target) in (1..).zip(&config.webhooks) {
        target.check().with_context(|| format!("[[webhooks]] number {number}"))?;
        ensure!(
            names.insert(target.name()),
            "[[webhooks]] number {number} needs a `name` of its own"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_named() {
        let hook = "[[webhooks]]\nurl = 'https://example.com'\nsecret = '0123456789abcdef'\n";
        for (text, words) in [
            (format!("{hook}types = ['sandboxes.*']"), "\"sandboxes.*\" is not like"),
            (format!("{hook}tenants = []"), "`tenants` is empty"),
            (format!("{hook}{hook}"), "number 2 needs a `name`"),
            (hook.replace("0123456789", ""), "`secret`: it needs at least 16"),
            (hook.replace("https", "ftp"), "`url`: it is not an http"),
            ("[traces]\nsample_ratio = 2".into(), "`sample_ratio`"),
            ("[audit]\nretention_seconds = 0".into(), "`retention_seconds`"),
        ] {
            let checked = toml::from_str(&text).map_err(Into::into).and_then(|all| check(&all));
            let error = format!("{:#}", checked.unwrap_err());
            assert!(error.contains(words), "{text}: {error}");
        }
    }

    #[test]
    fn a_family_stands_for_all_its_types() {
        for text in ["*", " Sandbox", "sandbox.*", "sandbox.end*", "sandbox.ended"] {
            assert!(text.parse::<TypePattern>().unwrap().matches("sandbox.ended"), "{text}");
        }
        assert!(!"sandbox.end".parse::<TypePattern>().unwrap().matches("sandbox.ended"));
    }
}
