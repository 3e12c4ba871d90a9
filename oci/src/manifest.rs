//! Indexes and manifests, in their OCI and Docker forms, and the choice of a platform.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{printable, quote};
use crate::limits::NESTED_INDEXES;
use crate::{Digest, Error, Limits, Result};

const CONFIG_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // Early Docker releases pushed configurations under this type.
    "application/octet-stream",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    media_type: Option<String>,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn is_attestation(&self) -> bool {
        self.annotation("vnd.docker.reference.type") == Some("attestation-manifest")
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }

    pub(crate) fn verify(&self, bytes: &[u8], what: &str) -> Result<()> {
        self.digest.verify(bytes, what)?;
        self.confirm_size(bytes.len() as u64, what)
    }

    pub(crate) fn confirm_size(&self, found: u64, what: &str) -> Result<()> {
        if found != self.size {
            return Err(Error::WrongDigest(format!(
                "{what} does not match its digest {}: expected {} bytes, found {found}",
                self.digest, self.size
            )));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Platform {
    #[serde(default)]
    pub os: String,
    #[serde(default)]
    pub architecture: String,
    pub variant: Option<String>,
}

impl Platform {
    pub(crate) fn host() -> Self {
        let architecture = go_name(std::env::consts::ARCH).into();
        Self { os: "linux".into(), architecture, variant: None }
    }

    pub(crate) fn runs_here(&self) -> bool {
        self.os == "linux" && go_name(&self.architecture) == go_name(std::env::consts::ARCH)
    }

    /// Whether every processor of the architecture can run it.
    fn is_baseline(&self) -> bool {
        matches!(self.variant.as_deref(), None | Some("" | "v1" | "v8"))
    }
}

fn go_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(formatter, "/{variant}"))
    }
}

pub(crate) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub(crate) enum Document {
    Index(Vec<Descriptor>),
    Manifest(Box<Manifest>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    schema_version: Option<u32>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Document {
    /// Goes by the content alone, which the digest covers, and not by a declared type.
    pub(crate) fn parse(bytes: &[u8], limits: &Limits) -> Result<Self> {
        let fields: Fields = parse_json(bytes, "the image's manifest")?;
        if fields.schema_version == Some(1) {
            return Err(Error::BadImage(
                "the image has a Docker schema 1 manifest, which is not supported; push it again with a current tool".into(),
            ));
        }
        match (fields.manifests, fields.config) {
            (Some(entries), None) => Ok(Self::Index(entries)),
            (None, Some(config)) => {
                let manifest = Manifest { config, layers: fields.layers.unwrap_or_default() };
                manifest.admit(limits)?;
                Ok(Self::Manifest(Box::new(manifest)))
            }
            _ => Err(Error::BadImage(
                "the image's manifest must have either `manifests` or `config`".into(),
            )),
        }
    }
}

impl Manifest {
    fn admit(&self, limits: &Limits) -> Result<()> {
        let config_type = self.config.media_type.as_deref();
        if let Some(other) = config_type.filter(|kind| !CONFIG_TYPES.contains(kind)) {
            return Err(Error::BadImage(format!(
                "this is not a container image: its configuration has the type {}",
                quote(other)
            )));
        }
        for layer in &self.layers {
            let Some(kind) = &layer.media_type else { continue };
            let fault = if kind.contains(".foreign.") || kind.contains(".nondistributable.") {
                "is a foreign layer"
            } else if kind.ends_with("+encrypted") {
                "is encrypted"
            } else if !kind.contains(".tar") {
                "is not a tar archive"
            } else {
                continue;
            };
            return Err(Error::BadImage(format!(
                "layer {} {fault} ({}), which is not supported",
                layer.digest,
                quote(kind)
            )));
        }
        limits.admit_layer_count(self.layers.len())?;
        limits.admit_download(self.layers.iter().map(|layer| layer.size))
    }
}

/// The entry for this host, from an index that lies inside `depth` others.
pub(crate) fn choose_platform(entries: &[Descriptor], depth: usize) -> Result<Descriptor> {
    if depth >= NESTED_INDEXES {
        return Err(Error::BadImage(format!(
            "the image's indexes are nested past the limit of {NESTED_INDEXES}"
        )));
    }
    let images = || entries.iter().filter(|entry| !entry.is_attestation());
    let ranked = images().filter_map(|entry| match &entry.platform {
        Some(platform) if !platform.runs_here() => None,
        Some(platform) => Some((u8::from(!platform.is_baseline()), entry)),
        // Its configuration will tell.
        None => Some((2, entry)),
    });
    if let Some((_, best)) = ranked.min_by_key(|(rank, _)| *rank) {
        return Ok(best.clone());
    }
    let offered: BTreeSet<_> =
        images().filter_map(|entry| entry.platform.as_ref()).map(Platform::to_string).collect();
    let offered = Vec::from_iter(offered).join(", ");
    Err(Error::BadImage(format!(
        "the image is not available for {}; it offers {}",
        Platform::host(),
        if offered.is_empty() { "no platform".into() } else { printable(offered) }
    )))
}

pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::BadImage(format!("{what} is not valid: {}", printable(error.to_string())))
    })
}
