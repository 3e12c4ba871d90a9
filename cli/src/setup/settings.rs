//! The daemon's configuration file. One that exists is never changed, so a flag that disagrees
//! with it is an error. None is written for a VMM that this host cannot run.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use blastwall_daemon::config::Config;
use blastwall_daemon::doctor::{self, QEMU_POINTER, Status};
use clap::ValueEnum;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::Args;
use crate::connection::DEFAULT_STATE_DIR;
use crate::failure::hinted;
use crate::options::Vmm;
use crate::{console, text_file};

pub struct Settings {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub vmm: Vmm,
    /// This host's clients then use another port than `listen`'s.
    pub tls: bool,
}

/// The keys that `setup` knows. The daemon checks the others.
#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Keys {
    listen: SocketAddr,
    state_dir: PathBuf,
    vmm: String,
    #[serde(skip_serializing)]
    tls: Option<IgnoredAny>,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7420).into(),
            state_dir: DEFAULT_STATE_DIR.into(),
            vmm: Vmm::Firecracker.name().to_owned(),
            tls: None,
        }
    }
}

impl Settings {
    pub fn establish(args: &Args) -> Result<Self> {
        let (path, exists) = (&args.config, args.config.exists());
        let unusable = || format!("cannot use {}", path.display());
        let text = if exists { text_file::read(path) } else { Ok(String::new()) };
        let stored: Keys = text.and_then(|text| text_file::toml(&text)).with_context(unusable)?;
        let wanted = Keys {
            listen: args.listen.unwrap_or(stored.listen),
            state_dir: args.state_dir.as_ref().unwrap_or(&stored.state_dir).clone(),
            vmm: args.vmm.map_or(stored.vmm.as_str(), |vmm| vmm.name()).to_owned(),
            tls: stored.tls,
        };
        let changes = [
            ("listen", wanted.listen != stored.listen),
            ("state_dir", wanted.state_dir != stored.state_dir),
            ("vmm", wanted.vmm != stored.vmm),
        ];
        let vmm = Vmm::from_str(&wanted.vmm, true).map_err(anyhow::Error::msg);
        let vmm = vmm.with_context(unusable)?;
        if !exists {
            if vmm == Vmm::Firecracker {
                require_firecracker_host()?;
            }
            super::install(path, toml::to_string(&wanted)?.as_bytes(), 0o644)?;
        } else if let Some((key, _)) = changes.into_iter().find(|(_, changed)| *changed) {
            return Err(hinted(
                format!("{} exists, and its `{key}` is not the one asked for", path.display()),
                "edit or remove that file, stop the daemon if it runs, and run setup again",
            ));
        } else {
            console::say(format!("Kept {}", path.display()));
        }
        Ok(Self {
            listen: wanted.listen,
            state_dir: wanted.state_dir,
            vmm,
            tls: wanted.tls.is_some(),
        })
    }
}

/// Checks only what installing packages cannot mend. The daemon checks the rest when it starts.
fn require_firecracker_host() -> Result<()> {
    let faults: String = doctor::quick(&Config::default())
        .into_iter()
        .filter(|check| check.status == Status::Failed && matches!(check.name, "kvm" | "cgroups"))
        .map(|check| format!("\n  - {}. {}", check.detail, check.fix.unwrap_or_default()))
        .collect();
    if faults.is_empty() {
        return Ok(());
    }
    Err(hinted(format!("this host cannot run Firecracker:{faults}"), QEMU_POINTER))
}
