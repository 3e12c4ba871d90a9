//! An image's identity, and what its configuration asks of the programs run in it.

use serde::{Deserialize, Serialize};

use crate::error::printable;
use crate::manifest::{Platform, parse_json};
use crate::{Digest, Error, Result};

/// An image for Linux on this host's architecture.
#[derive(Clone, Debug)]
pub struct Image {
    /// What the reference named: an index or a manifest.
    pub digest: Digest,
    /// This platform's manifest. For a `docker save` archive, the configuration's digest.
    pub manifest_digest: Digest,
    /// Covers the configuration and, through its `diff_ids`, every layer.
    pub config_digest: Digest,
    pub config: ImageConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageConfig {
    pub env: Vec<(String, String)>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
    pub on_build: Vec<String>,
}

#[derive(Deserialize)]
struct Document {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// Docker writes `null` for an empty list, so every field is optional.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

/// Gives the settings, and the digest of each of the `layers` once decompressed.
pub(crate) fn parse_config(bytes: &[u8], layers: usize) -> Result<(ImageConfig, Vec<Digest>)> {
    let document: Document = parse_json(bytes, "the image's configuration")?;
    let stated = |text: Option<String>| text.filter(|text| !text.is_empty());
    let host = Platform::host();
    let platform = Platform {
        os: stated(document.os).unwrap_or_else(|| host.os.clone()),
        architecture: stated(document.architecture).unwrap_or_else(|| host.architecture.clone()),
        variant: None,
    };
    if !platform.runs_here() {
        return Err(Error::BadImage(format!(
            "the image is for {}, but this host runs {host}",
            printable(platform.to_string())
        )));
    }
    let diff_ids = document.rootfs.diff_ids.unwrap_or_default();
    if diff_ids.len() != layers {
        return Err(Error::BadImage(format!(
            "the image's manifest lists {layers} layers, but its configuration lists {}",
            diff_ids.len()
        )));
    }
    let settings = document.config.unwrap_or_default();
    let env = settings.env.iter().flatten().filter_map(|entry| entry.split_once('='));
    let env = env.filter(|(name, _)| !name.is_empty());
    let config = ImageConfig {
        env: env.map(|(name, value)| (name.into(), value.into())).collect(),
        user: stated(settings.user),
        working_dir: stated(settings.working_dir),
        entrypoint: settings.entrypoint.unwrap_or_default(),
        cmd: settings.cmd.unwrap_or_default(),
        shell: settings.shell.unwrap_or_default(),
        on_build: settings.on_build.unwrap_or_default(),
    };
    Ok((config, diff_ids))
}
