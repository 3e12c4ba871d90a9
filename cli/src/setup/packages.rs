//! Installs the host's missing packages from its own apt sources.

use std::process::Command;

use anyhow::{Context, Result};

use super::run_tool;
use crate::console::{note, say};
use crate::options::Vmm;

const HOST_PACKAGES: &str = include_str!("../../../images/host-packages.txt");

pub fn install(vmm: Vmm) -> Result<()> {
    let lines = HOST_PACKAGES.lines().map(str::trim);
    let listed = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut missing: Vec<_> =
        listed.chain((vmm == Vmm::Qemu).then_some("qemu-system-x86")).collect();
    let query = ["--show", "--showformat=${Package} ${db:Status-Status}\n"];
    let Ok(known) = Command::new("dpkg-query").args(query).output() else {
        let names = missing.join(" ");
        note("warning", format!("this host has no dpkg; install its equivalents of: {names}"));
        return Ok(());
    };
    let known = String::from_utf8_lossy(&known.stdout);
    missing.retain(|name| !known.lines().any(|line| line.strip_suffix(" installed") == Some(name)));
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    say(format!("Installing {names}"));
    let apt = || {
        let mut command = Command::new("apt-get");
        command.env("DEBIAN_FRONTEND", "noninteractive");
        command.args(["-q", "-o", "DPkg::Lock::Timeout=300"]);
        command
    };
    // One broken source fails the update, though the others may have all that is needed.
    if let Err(error) = run_tool(apt().arg("update")) {
        note("warning", format!("{error:#}"));
    }
    run_tool(apt().args(["install", "--yes", "--no-install-recommends"]).args(&missing))
        .with_context(|| format!("cannot install {names}"))
}
