//! Finds the daemon: by the environment, the user's configuration, or root's state directory.
//! A stored key is never sent to another URL than the one stored with it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::failure::hinted;
use crate::{console, text_file};

pub const DEFAULT_STATE_DIR: &str = "/var/lib/blastwall";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserConfig {
    pub url: Option<String>,
    pub api_key: Option<String>,
}

impl UserConfig {
    pub fn path() -> Option<PathBuf> {
        let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let base = base.filter(|base| base.is_absolute());
        Some(
            base.or_else(|| Some(std::env::home_dir()?.join(".config")))?
                .join("blastwall/config.toml"),
        )
    }

    pub fn read(path: &Path) -> Result<Self> {
        let config = text_file::read(path).and_then(|text| text_file::toml(&text));
        config.with_context(|| format!("cannot use {}", path.display()))
    }

    fn load() -> Result<Self> {
        let own = Self { url: variable("BLASTWALL_URL"), api_key: variable("BLASTWALL_API_KEY") };
        match Self::path() {
            Some(path) if (own.url.is_none() || own.api_key.is_none()) && path.exists() => {
                Ok(own.over(Self::read(&path)?))
            }
            _ => Ok(own),
        }
    }

    fn over(self, stored: Self) -> Self {
        let same_daemon = match (&self.url, &stored.url) {
            (Some(own), Some(stored)) => own.trim_end_matches('/') == stored.trim_end_matches('/'),
            _ => true,
        };
        Self {
            url: self.url.or(stored.url),
            api_key: self.api_key.or(stored.api_key.filter(|_| same_daemon)),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Daemon")]
pub struct Connection {
    /// Where root finds the daemon when none is configured [env: BLASTWALL_STATE_DIR]
    /// [default: /var/lib/blastwall]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub enum Target {
    Configured(Client),
    Local(StateDir),
}

impl Connection {
    pub fn target(&self) -> Result<Target> {
        let UserConfig { url, api_key } = UserConfig::load()?;
        if let Some(url) = url {
            if self.state_dir.is_some() {
                console::note("warning", format!("--state-dir has no effect: {url} is configured"));
            }
            let key = api_key.ok_or_else(|| {
                hinted(format!("there is no API key for {url}"), "set BLASTWALL_API_KEY")
            })?;
            return Client::new(&url, &key).map(Target::Configured);
        }
        if !rustix::process::geteuid().is_root() {
            return Err(no_daemon("no daemon is configured for this user".to_owned()));
        }
        let inherited = std::env::var_os("BLASTWALL_STATE_DIR").filter(|path| !path.is_empty());
        let path = self.state_dir.clone().or(inherited.map(PathBuf::from));
        Ok(Target::Local(StateDir { path: path.unwrap_or(DEFAULT_STATE_DIR.into()), api_key }))
    }

    pub async fn client(&self) -> Result<Client> {
        match self.target()? {
            Target::Configured(client) => Ok(client),
            Target::Local(state) => state.running().await.ok_or_else(|| {
                no_daemon(format!(
                    "no daemon is configured, and none runs in {}",
                    state.path.display()
                ))
            }),
        }
    }
}

fn no_daemon(message: String) -> anyhow::Error {
    hinted(message, "run `blastwall setup`, or set BLASTWALL_URL and BLASTWALL_API_KEY")
}

pub struct StateDir {
    pub path: PathBuf,
    /// Used in place of the operator's key.
    pub api_key: Option<String>,
}

impl StateDir {
    /// A killed daemon leaves its address behind, so only an answer proves that one runs.
    pub async fn running(&self) -> Option<Client> {
        let client = self.client(&self.read("address").ok()?).ok()?;
        client.probe("healthz").await.then_some(client)
    }

    pub fn client(&self, url: &str) -> Result<Client> {
        Client::new(url, &self.key()?)
    }

    pub fn key(&self) -> Result<String> {
        self.api_key.clone().map_or_else(|| self.read("admin.key"), Ok)
    }

    fn read(&self, name: &str) -> Result<String> {
        let path = self.path.join(name);
        let text = text_file::read(&path);
        Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_key_goes_only_to_its_own_daemon() {
        let key_for = |url: Option<&str>| {
            let stored =
                UserConfig { url: Some("http://a.test".into()), api_key: Some("k".into()) };
            UserConfig { url: url.map(String::from), api_key: None }.over(stored).api_key
        };
        assert_eq!(key_for(None).as_deref(), Some("k"));
        assert_eq!(key_for(Some("http://a.test/")).as_deref(), Some("k"));
        assert_eq!(key_for(Some("http://b.test")), None);
    }
}
