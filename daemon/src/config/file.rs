//! The configuration file, as it was when it was read.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const DEFAULT_FILE: &str = "/etc/blastwall/config.toml";

/// The default stands for no file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct File {
    pub path: Option<PathBuf>,
    text: String,
}

impl File {
    /// Reads `path`, or the default file if there is one.
    pub fn read(path: Option<&Path>) -> anyhow::Result<Self> {
        let default = Path::new(DEFAULT_FILE);
        let Some(path) = path.or(default.exists().then_some(default)) else {
            return Ok(Self::default());
        };
        let read = || Self::of(std::fs::read(path)?);
        Ok(Self { path: Some(path.into()), ..read().with_context(|| unusable(path))? })
    }

    pub(super) fn of(bytes: Vec<u8>) -> anyhow::Result<Self> {
        let text = String::from_utf8(bytes)
            .map_err(|_| anyhow!("it is not UTF-8 text; save it with that encoding"))?;
        Ok(Self { path: None, text: text.trim_start_matches('\u{feff}').into() })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        let path = self.path.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
        toml::from_str(&self.text).with_context(|| unusable(path))
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use the configuration file {}", path.display())
}
