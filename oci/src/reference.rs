//! Image names, read and completed by Docker's rules.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::error::quote;
use crate::{Digest, Error, Result};

const DEFAULT_REGISTRY: &str = "docker.io";
const NAME_BYTES: usize = 255;
const TAG_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<Digest>,
}

impl Reference {
    /// The host in lower case, with its port if one was given.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// `latest` if neither a tag nor a digest was given. A digest overrules the tag.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn digest(&self) -> Option<&Digest> {
        self.digest.as_ref()
    }

    /// The host that serves the registry's API.
    pub(crate) fn endpoint(&self) -> String {
        match self.registry.as_str() {
            DEFAULT_REGISTRY => format!("registry-1.{DEFAULT_REGISTRY}"),
            other => other.into(),
        }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            Error::BadReference(format!("{} is not an image reference: {why}", quote(text)))
        };
        if text.is_empty() {
            return Err(bad("it is empty"));
        }
        if text.contains(char::is_whitespace) {
            return Err(bad("it contains a space or a line break"));
        }
        if text.contains("://") {
            return Err(bad("leave out the scheme, as in `registry.example.com/app:1.0`"));
        }
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest.parse()?)),
            None => (text, None),
        };
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, digest.is_none().then_some("latest")),
        };
        let (registry, path) = split_registry(name);
        if !is_host(&registry) {
            return Err(bad("the registry must be a host name or address, with an optional port"));
        }
        if path.contains(|character: char| character.is_ascii_uppercase()) {
            return Err(bad("the repository name must be lower case"));
        }
        if !path.split('/').all(is_path_component) {
            return Err(bad(
                "a repository name is letters and digits, joined by `/`, `.`, `_`, `__` or dashes",
            ));
        }
        if name.len() > NAME_BYTES {
            return Err(bad(&format!("the name is longer than {NAME_BYTES} characters")));
        }
        if tag.is_some_and(|tag| !is_tag(tag)) {
            return Err(bad(&format!(
                "a tag is 1 to {TAG_BYTES} letters, digits, `_`, `.` or `-`, and starts with neither `.` nor `-`"
            )));
        }
        let official = registry == DEFAULT_REGISTRY && !path.contains('/');
        let repository = if official { format!("library/{path}") } else { path.into() };
        Ok(Self { registry, repository, tag: tag.map(String::from), digest })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.registry, self.repository)?;
        if let Some(tag) = &self.tag {
            write!(formatter, ":{tag}")?;
        }
        self.digest.iter().try_for_each(|digest| write!(formatter, "@{digest}"))
    }
}

fn split_registry(name: &str) -> (String, &str) {
    match name.split_once('/') {
        Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => {
            let host = first.to_ascii_lowercase();
            let is_alias = host.strip_prefix("index.") == Some(DEFAULT_REGISTRY);
            (if is_alias { DEFAULT_REGISTRY.into() } else { host }, path)
        }
        _ => (DEFAULT_REGISTRY.into(), name),
    }
}

fn is_host(registry: &str) -> bool {
    let (host, port) = match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (registry, "443"),
    };
    let is_label = |label: &str| {
        has_alphanumeric_ends(label)
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_name = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_name && !port.starts_with('+') && port.parse::<u16>().is_ok_and(|port| port != 0)
}

fn is_path_component(part: &str) -> bool {
    has_alphanumeric_ends(part)
        && part.split(|character: char| character.is_ascii_alphanumeric()).all(|separator| {
            matches!(separator, "." | "_" | "__") || separator.bytes().all(|byte| byte == b'-')
        })
}

fn has_alphanumeric_ends(text: &str) -> bool {
    let alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric)
}

fn is_tag(tag: &str) -> bool {
    (1..=TAG_BYTES).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}
