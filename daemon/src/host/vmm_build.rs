//! Keeps a copy of each VMM that wrote a snapshot, since only that build is sure to load it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use super::checks::Check;
use super::layout::{Layout, write_whole};
use super::{find_program, images};
use crate::config::{Config, VmmKind};
use crate::id;
use crate::snapshot::VmmBuild;

const PINNED: &str = "1.18.0";
const PINNED_SHA256: &str = "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd";
const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const OLDEST_FIRECRACKER: [u32; 3] = [1, 12, 0];
/// Upstream fixes only its last two minor releases.
const OLDEST_SUPPORTED_UPSTREAM: [u32; 3] = [1, 17, 0];
const QEMU: &str = "qemu-system-x86_64";
/// Some distributions ship the emulator as a module that fits only the build it came with.
const QEMU_MODULE: &str = "/usr/lib/x86_64-linux-gnu/qemu/accel-tcg-x86_64.so";

/// A VMM's files, by the names they get in the state directory. The first is the VMM itself.
struct Source {
    files: Vec<(&'static str, PathBuf)>,
    version: [u32; 3],
}

impl Source {
    /// `None` when the pinned Firecracker is to be fetched.
    fn configured(config: &Config) -> anyhow::Result<Option<Self>> {
        match (config.vmm, &config.firecracker.binary) {
            (VmmKind::Firecracker, None) => Ok(None),
            (VmmKind::Firecracker, Some(binary)) => {
                let beside = || binary.with_file_name("jailer");
                let jailer = config.firecracker.jailer.clone().unwrap_or_else(beside);
                Self::firecracker(binary.clone(), jailer).map(Some)
            }
            (VmmKind::Qemu, _) => {
                let binary = config.qemu.binary.clone().or_else(|| find_program(QEMU));
                let binary = binary.with_context(|| format!("{QEMU} is not installed"))?;
                let version = version_of(&binary)?;
                let mut files = vec![("qemu", binary)];
                if Path::new(QEMU_MODULE).exists() {
                    files.push(("accel-tcg-x86_64.so", QEMU_MODULE.into()));
                }
                Ok(Some(Self { files, version }))
            }
        }
    }

    fn firecracker(binary: PathBuf, jailer: PathBuf) -> anyhow::Result<Self> {
        let version = version_of(&binary)?;
        ensure!(version_of(&jailer)? == version, "{jailer:?} is not of {binary:?}'s release");
        ensure!(version >= OLDEST_FIRECRACKER, "{binary:?} is older than Firecracker 1.12");
        Ok(Self { files: vec![("firecracker", binary), ("jailer", jailer)], version })
    }
}

pub fn check(config: &Config) -> Check {
    match (Source::configured(config), config.vmm) {
        (Ok(None), _) => {
            Check::ok("vmm", format!("Firecracker {PINNED} is fetched at the first start"))
        }
        (Ok(Some(Source { version: [major, minor, patch], .. })), kind) => {
            let detail = format!("{} {major}.{minor}.{patch}", kind.name());
            if kind == VmmKind::Qemu || [major, minor, patch] >= OLDEST_SUPPORTED_UPSTREAM {
                return Check::ok("vmm", detail);
            }
            let fix = format!("Remove `firecracker.binary` to use the pinned {PINNED}");
            Check::failed("vmm", format!("{detail} no longer gets security fixes"), fix).only_warn()
        }
        (Err(error), VmmKind::Qemu) => {
            Check::failed("vmm", format!("{error:#}"), "Run `sudo apt-get install qemu-system-x86`")
        }
        (Err(error), VmmKind::Firecracker) => {
            let fix = "Correct `firecracker.binary` and `firecracker.jailer`, or remove them";
            Check::failed("vmm", format!("{error:#}"), fix)
        }
    }
}

/// Copies the configured VMM into the state directory, fetching it first if need be.
pub fn install(config: &Config, layout: &Layout) -> anyhow::Result<VmmBuild> {
    let source = match Source::configured(config)? {
        Some(source) => source,
        None => {
            let official = format!("{RELEASES}/v{PINNED}/firecracker-v{PINNED}-x86_64.tgz");
            let url = config.firecracker.download_url.as_ref().unwrap_or(&official);
            let image = images::FIRECRACKER.ensure(&config.image_dir(), &[url, PINNED_SHA256]);
            let image = image
                .context("no Firecracker; `firecracker.binary` can name a copy of your own")?;
            Source::firecracker(image.dir.join("firecracker"), image.dir.join("jailer"))?
        }
    };
    let digests: Result<String, _> =
        source.files.iter().map(|(_, path)| id::sha256_file(path)).collect();
    let digest = id::sha256(digests?.as_bytes());
    let dir = layout.vmm_builds().join(&digest);
    fs::create_dir_all(&dir)?;
    fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
    for (name, path) in source.files.iter().filter(|(name, _)| !dir.join(name).exists()) {
        write_whole(&dir.join(name), &fs::read(path)?, 0o555)?;
    }
    Ok(VmmBuild { kind: config.vmm, version: source.version, digest })
}

/// The digests of the builds in the state directory.
pub fn installed(layout: &Layout) -> std::io::Result<Vec<String>> {
    let entries = fs::read_dir(layout.vmm_builds())?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

fn version_of(program: &Path) -> anyhow::Result<[u32; 3]> {
    let output = Command::new(program).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    parse_version(&String::from_utf8_lossy(&output.stdout))
        .with_context(|| format!("`{} --version` names no version", program.display()))
}

fn parse_version(text: &str) -> Option<[u32; 3]> {
    text.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split(['.', '-']).map(str::parse);
        Some([numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?])
    })
}

#[cfg(test)]
mod tests {
    use super::parse_version;

    #[test]
    fn reads_each_vmms_version_line() {
        assert_eq!(parse_version("Firecracker v1.12.1\n\n"), Some([1, 12, 1]));
        assert_eq!(parse_version("Jailer v1.17.0-dev\n"), Some([1, 17, 0]));
        assert_eq!(parse_version("QEMU emulator version 7.2.22 (Debian 1:7.2)"), Some([7, 2, 22]));
        assert_eq!(parse_version("no such option"), None);
    }
}
