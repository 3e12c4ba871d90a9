//! The daemon's configuration: flags over variables over the file over the defaults.

mod audit;
mod capacity;
mod cluster;
mod file;
mod reload;
mod runs;
mod templates;
mod tls;

pub use audit::*;
pub use capacity::Capacity;
pub use cluster::{Cluster, Storage};
pub use file::{DEFAULT_FILE, File};
pub(crate) use reload::{changed_keys, is_reloadable};
pub use runs::*;
pub use templates::*;
pub use tls::Tls;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use blastwall_protocol::rest::SecretValue;
use serde::{Deserialize, Serialize};

use crate::egress;

pub const MIN_DISK_MIB: u32 = 256;
const MIN_MEMORY_MIB: u32 = 128;
const MAX_VCPUS: u32 = 32;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    pub metrics_listen: Option<SocketAddr>,
    /// Default: the API's address, on the next port if that is free and else on any.
    pub preview_listen: Option<SocketAddr>,
    /// Such as `https://*.preview.example.com`. Default: `http://*.localhost:PORT`.
    pub preview_url: Option<String>,
    pub tls: Option<Tls>,
    pub cors_origins: Vec<String>,
    pub state_dir: PathBuf,
    pub image_dir: Option<PathBuf>,
    /// Default: SQLite, in the state directory.
    pub database_url: Option<SecretValue>,
    pub database_connections: u16,
    pub cluster: Option<Cluster>,
    pub storage: Option<Storage>,
    pub vmm: VmmKind,
    pub on_shutdown: OnShutdown,
    pub spare_slots: usize,
    pub agent_timeout_seconds: u64,
    pub firecracker: Firecracker,
    pub qemu: Qemu,
    pub guest: Guest,
    pub defaults: Defaults,
    pub shapes: Shapes,
    pub capacity: Capacity,
    pub retention: Retention,
    pub approvals: Approvals,
    pub templates: Templates,
    pub runs: Runs,
    pub audit: Audit,
    pub log: Log,
    pub traces: Traces,
    pub webhooks: Vec<WebhookTarget>,
    pub pool: BTreeMap<String, Pool>,
    pub egress: egress::Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VmmKind {
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnShutdown {
    Keep,
    Drain,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Firecracker {
    pub binary: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    /// Another place to get the pinned release from. Its hash is checked all the same.
    pub download_url: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Qemu {
    pub binary: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guest {
    /// A static agent to use in place of the embedded one.
    pub agent: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub ttl_seconds: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shapes {
    pub vcpus: Vec<u32>,
    pub memory_mib: Vec<u32>,
    pub max_disk_mib: u32,
}

/// The vCPUs and memory that a snapshot is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub ended_seconds: u64,
    pub paused_seconds: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    pub timeout_seconds: u64,
    pub webhook_url: Option<String>,
    pub webhook_secret: Option<SecretValue>,
    pub webhook_decides: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub min: Option<usize>,
    pub max: Option<usize>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7420).into(),
            metrics_listen: None,
            preview_listen: None,
            preview_url: None,
            tls: None,
            cors_origins: Vec::new(),
            state_dir: "/var/lib/blastwall".into(),
            image_dir: None,
            database_url: None,
            database_connections: 10,
            cluster: None,
            storage: None,
            vmm: VmmKind::Firecracker,
            on_shutdown: OnShutdown::Keep,
            spare_slots: 24,
            agent_timeout_seconds: 120,
            firecracker: Firecracker::default(),
            qemu: Qemu::default(),
            guest: Guest::default(),
            defaults: Defaults::default(),
            shapes: Shapes::default(),
            capacity: Capacity::default(),
            retention: Retention::default(),
            approvals: Approvals::default(),
            templates: Templates::default(),
            runs: Runs::default(),
            audit: Audit::default(),
            log: Log::default(),
            traces: Traces::default(),
            webhooks: Vec::new(),
            pool: [("base".into(), Pool { max: Some(8), ..Pool::default() })].into(),
            egress: egress::Settings::default(),
        }
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 1024, disk_mib: 10240, ttl_seconds: 900 }
    }
}

impl Default for Shapes {
    fn default() -> Self {
        Self {
            vcpus: vec![1, 2, 4, 8],
            memory_mib: vec![256, 512, 1024, 2048, 4096, 8192, 16384],
            max_disk_mib: 262_144,
        }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { ended_seconds: 7 * 24 * 3600, paused_seconds: None }
    }
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            timeout_seconds: 300,
            webhook_url: None,
            webhook_secret: None,
            webhook_decides: false,
        }
    }
}

impl VmmKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }
}

impl Pool {
    pub fn bounds(&self) -> (usize, usize) {
        let min = self.min.unwrap_or(self.max.map_or(2, |max| max.min(2)));
        (min, self.max.unwrap_or(min))
    }
}

impl Shapes {
    /// The smallest shape that holds this much. The error names the field.
    pub fn round_up(&self, vcpus: u32, memory_mib: u32) -> Result<Shape, String> {
        let round = |field: &str, wanted: u32, offered: &[u32]| {
            let fit = offered.iter().copied().filter(|&size| wanted > 0 && size >= wanted).min();
            let most = offered.iter().max().unwrap_or(&0);
            fit.ok_or_else(|| format!("`{field}` must be from 1 to {most}, not {wanted}"))
        };
        Ok(Shape {
            vcpus: round("vcpus", vcpus, &self.vcpus)?,
            memory_mib: round("memory_mib", memory_mib, &self.memory_mib)?,
        })
    }

    pub fn check_disk(&self, disk_mib: u32) -> Result<u32, String> {
        let most = self.max_disk_mib;
        (MIN_DISK_MIB..=most).contains(&disk_mib).then_some(disk_mib).ok_or_else(|| {
            format!("`disk_mib` must be from {MIN_DISK_MIB} to {most}, not {disk_mib}")
        })
    }
}

impl Config {
    /// Reads `file`, or the default file if there is one.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        File::read(file)?.parse()
    }

    pub fn image_dir(&self) -> PathBuf {
        self.image_dir.clone().unwrap_or_else(|| self.state_dir.join("images"))
    }

    /// The shape for these sizes, or for the default where one is missing.
    pub fn shape(&self, vcpus: Option<u32>, memory_mib: Option<u32>) -> Result<Shape, String> {
        let defaults = &self.defaults;
        self.shapes
            .round_up(vcpus.unwrap_or(defaults.vcpus), memory_mib.unwrap_or(defaults.memory_mib))
    }

    /// `cors_origins` as browsers write them.
    pub fn allowed_origins(&self) -> anyhow::Result<Vec<String>> {
        let allowed = |text: &String| {
            let exact = origin(text).filter(|origin| !origin.contains('*'));
            let found = exact.or_else(|| (text == "*").then(|| text.clone()));
            found.with_context(|| {
                format!("`cors_origins`: `{text}` is not like `https://app.example.com`, or `*`")
            })
        };
        self.cors_origins.iter().map(allowed).collect()
    }

    /// Checks what the keys' types alone do not.
    pub fn check(&self) -> anyhow::Result<()> {
        let in_table = |table: &str, problem: String| anyhow::anyhow!("[{table}]: {problem}");
        ensure!(
            self.shapes.vcpus.iter().all(|count| (1..=MAX_VCPUS).contains(count)),
            "[shapes]: each of `vcpus` must be from 1 to {MAX_VCPUS}"
        );
        ensure!(
            self.shapes.memory_mib.iter().all(|&size| size >= MIN_MEMORY_MIB),
            "[shapes]: each of `memory_mib` must be at least {MIN_MEMORY_MIB}"
        );
        self.shape(None, None).map_err(|problem| in_table("defaults", problem))?;
        self.shapes.check_disk(self.defaults.disk_mib).map_err(|e| in_table("defaults", e))?;
        for (key, value) in [
            ("defaults.ttl_seconds", self.defaults.ttl_seconds),
            ("agent_timeout_seconds", self.agent_timeout_seconds),
            ("approvals.timeout_seconds", self.approvals.timeout_seconds),
            ("capacity.sandboxes", self.capacity.sandboxes.into()),
            ("capacity.memory_mib", self.capacity.memory_mib.unwrap_or(1).into()),
            ("retention.ended_seconds", self.retention.ended_seconds),
            ("retention.paused_seconds", self.retention.paused_seconds.unwrap_or(1)),
        ] {
            ensure!(
                (1..=u32::MAX.into()).contains(&value),
                "`{key}` must be from 1 to {}",
                u32::MAX
            );
        }
        for (name, pool) in &self.pool {
            let table = format!("pool.{name}");
            self.shape(pool.vcpus, pool.memory_mib).map_err(|e| in_table(&table, e))?;
            let (min, max) = pool.bounds();
            ensure!(min <= max, "[{table}]: `min` ({min}) is above `max` ({max})");
        }
        self.allowed_origins()?;
        self.tls.as_ref().map_or(Ok(()), Tls::check)?;
        self.capacity.check()?;
        self.check_cluster()?;
        self.templates.check()?;
        self.runs.check()?;
        audit::check(self)?;
        if let Some(pattern) = &self.preview_url {
            let is_origin =
                pattern.contains("://*.") && origin(&pattern.replacen('*', "a", 1)).is_some();
            ensure!(
                is_origin,
                "`preview_url` must be like `https://*.preview.example.com`, not `{pattern}`"
            );
        }
        ensure!(
            self.firecracker.binary.is_some() || self.firecracker.jailer.is_none(),
            "[firecracker]: `jailer` needs `binary`, since the two must be of one release"
        );
        Ok(())
    }
}

/// A scheme, host and port, and nothing more.
fn origin(text: &str) -> Option<String> {
    let url = url::Url::parse(text.trim()).ok()?;
    let origin = url.origin().ascii_serialization();
    (url.as_str() == format!("{origin}/")).then_some(origin)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: &[u8]) -> anyhow::Result<Config> {
        File::of(bytes.into())?.parse()
    }

    fn problem(text: &str) -> String {
        format!("{:#}", parse(text.as_bytes()).and_then(|c| c.check()).unwrap_err())
    }

    #[test]
    fn the_defaults_are_sound() {
        Config::default().check().unwrap();
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "\u{feff}vmm = \"qemu\" \r\n\r\n[pool.base]\r\n  min = 3\r\n";
        let config = parse(text.as_bytes()).unwrap();
        assert_eq!((config.vmm, config.pool["base"].bounds()), (VmmKind::Qemu, (3, 3)));
        assert!(parse(b"\xff\xfev\0").unwrap_err().to_string().contains("UTF-8"));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("lisen = \"127.0.0.1:1\"", "lisen"),
            ("[pool.base]\nmin = 3\nmax = 2", "`min` (3) is above `max` (2)"),
            ("[defaults]\nmemory_mib = 0", "[defaults]: `memory_mib`"),
            ("[shapes]\nvcpus = []", "`vcpus`"),
            ("[capacity]\nsandboxes = 0", "capacity.sandboxes"),
            ("[tls]\nkey_file = \"k\"", "certificate_file"),
            ("vmm = \"docker\"", "firecracker"),
            ("cors_origins = [\"example.com\"]", "cors_origins"),
            ("preview_url = \"https://example.com\"", "preview_url"),
        ] {
            assert!(problem(text).contains(expected), "{text}: {}", problem(text));
        }
    }

    #[test]
    fn sizes_round_up_to_a_shape() {
        let shapes = Shapes::default();
        assert_eq!(shapes.round_up(3, 257), Ok(Shape { vcpus: 4, memory_mib: 512 }));
        assert!(shapes.round_up(0, 256).is_err() && shapes.round_up(1, 16385).is_err());
    }
}
