//! All that a restore needs, as it is stored.

use std::collections::BTreeMap;
use std::path::Path;

use blastwall_protocol::rest::{CommandLine, ReadyCheck};
use serde::{Deserialize, Serialize};

use crate::config::{Shape, VmmKind};
use crate::host::proc_field;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub platform: Platform,
    pub template: TemplateInfo,
    pub guest: GuestImage,
    pub agent_protocol: u32,
    pub shape: Shape,
    pub disk: Blob,
    pub memory: Blob,
    /// The pages that differ from `memory`, oldest first. Other snapshots may have these too.
    #[serde(default)]
    pub changes: Vec<Blob>,
    /// The VMM's record of the vCPUs and devices.
    pub state: Blob,
    /// Why `memory` and `state` no longer fit `disk`, so that only a boot can use it.
    pub memory_lost: Option<String>,
    /// The names behind the synthetic addresses that the guest may remember, in address order.
    pub names: Vec<String>,
    /// What it took on the disk where it was made, for a node that has no copy.
    #[serde(default)]
    pub space_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub id: String,
    pub bytes: u64,
}

/// The read-only files that a guest boots from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestImage {
    pub kernel: Blob,
    /// Holds the agent.
    pub initramfs: Blob,
    pub modules: Blob,
    pub root: Blob,
}

/// How commands run in a template unless they say otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TemplateInfo {
    pub name: String,
    pub user: String,
    /// Default: the user's home.
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub commands: Commands,
}

/// A template's own commands. They go with every snapshot, which may outlive the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub start: Option<CommandLine>,
    pub ready: Option<ReadyCheck>,
    pub after_clone: Option<CommandLine>,
}

/// What must be the same for a snapshot's memory to be restored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Platform {
    pub vmm: VmmBuild,
    /// The host's CPU model and kernel release, as far as the VMM depends on them.
    pub host: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmmBuild {
    pub kind: VmmKind,
    pub version: [u32; 3],
    /// Names its directory in the state directory.
    pub digest: String,
}

impl Manifest {
    pub const VERSION: u32 = 1;

    /// Each blob, with the part that it plays.
    pub fn blobs(&self) -> impl Iterator<Item = (&'static str, &Blob)> {
        self.guest.blobs().into_iter().chain(self.saved())
    }

    /// Those that are not the guest image's.
    pub fn saved(&self) -> impl Iterator<Item = (&'static str, &Blob)> {
        let whole = [("disk", &self.disk), ("memory", &self.memory), ("state", &self.state)];
        whole.into_iter().chain(self.changes.iter().map(|layer| ("memory", layer)))
    }

    pub fn disk_mib(&self) -> u32 {
        u32::try_from(self.disk.bytes >> 20).unwrap_or(u32::MAX)
    }
}

impl GuestImage {
    pub fn blobs(&self) -> [(&'static str, &Blob); 4] {
        let Self { kernel, initramfs, modules, root } = self;
        [("kernel", kernel), ("initramfs", initramfs), ("modules", modules), ("root", root)]
    }
}

impl Blob {
    pub fn of_digest(sha256: &str, bytes: u64) -> Self {
        Self { id: format!("sha256-{sha256}"), bytes }
    }

    /// `sha256:` and its hash, if it is named after that.
    pub fn digest(&self) -> Option<String> {
        self.id.strip_prefix("sha256-").map(|hash| format!("sha256:{hash}"))
    }

    pub fn is_whole_at(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == self.bytes)
    }
}

impl Platform {
    pub fn here(vmm: VmmBuild) -> Self {
        Self { host: Self::host_for(vmm.kind), vmm }
    }

    pub fn host_for(kind: VmmKind) -> String {
        let cpu = |key| proc_field("/proc/cpuinfo", key).unwrap_or_default();
        if kind == VmmKind::Qemu {
            // The guest's clock runs on the host's cycle counter.
            return format!("a CPU emulated on {}", cpu("model name"));
        }
        let (vendor, family, model) = (cpu("vendor_id"), cpu("cpu family"), cpu("model"));
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        format!("{vendor} family {family} model {model} under Linux {kernel}")
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The first released form. It must always parse.
    pub const VERSION_1: &str = r#"{"version": 1,
        "platform": {"vmm": {"kind": "firecracker", "version": [1, 12, 1], "digest": "d"}, "host": "h"},
        "template": {"name": "base", "user": "user", "cwd": null, "env": {}},
        "guest": {"kernel": {"id": "k", "bytes": 1}, "initramfs": {"id": "i", "bytes": 1},
                  "modules": {"id": "o", "bytes": 1}, "root": {"id": "r", "bytes": 1}},
        "agent_protocol": 1, "shape": {"vcpus": 1, "memory_mib": 256},
        "disk": {"id": "d", "bytes": 268435456}, "memory": {"id": "m", "bytes": 1},
        "state": {"id": "s", "bytes": 1}, "names": ["example.com"]}"#;

    #[test]
    fn the_first_stored_form_opens() {
        let manifest: Manifest = serde_json::from_str(VERSION_1).unwrap();
        let ids: String = manifest.blobs().map(|(_, blob)| blob.id.as_str()).collect();
        assert_eq!((ids.as_str(), manifest.disk_mib()), ("kiordms", 256));
    }
}
