//! A machine's directory, which its VMM owns and may have filled with traps: no link in it is
//! ever followed.

use std::fs::{self, Permissions};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Signal, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::message::{Name, Share, Source};
use super::process::{self, Process};
use crate::config::VmmKind;
use crate::host::layout::Layout;
use crate::id::Id;

const VERSION: u32 = 1;
/// No other name is linked in, so the API process cannot plant a program or a pid file.
const SHARED_NAMES: [&str; 9] = [
    "kernel",
    "initramfs",
    "modules",
    "root",
    "disk",
    "memory",
    "state",
    "saved-state",
    "saved-memory",
];
const SOCKET_PATIENCE: Duration = Duration::from_secs(60);

/// Kept beside the jail, out of the VMM's reach, for the next daemon's helper.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    version: u32,
    kind: VmmKind,
    uid: u32,
    #[serde(flatten)]
    process: Option<Process>,
}

pub struct Jail {
    pub id: Id,
    /// What the jailer is given as its base.
    pub base: PathBuf,
    /// Held until the VMM holds it.
    pub namespace: Mutex<Option<OwnedFd>>,
    record: Mutex<Record>,
}

impl Jail {
    pub fn new(layout: &Layout, id: Id, kind: VmmKind, uid: u32) -> Self {
        Self::with(layout, id, Record { version: VERSION, kind, uid, process: None })
    }

    /// `None` if there is no record, or one that a power failure has left unreadable.
    pub fn load(layout: &Layout, id: Id) -> anyhow::Result<Option<Self>> {
        let json = match fs::read(layout.jails().join(id.to_string()).join("machine.json")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            json => json?,
        };
        let record: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
        let is_newer = record["version"].as_u64().is_some_and(|version| version > VERSION.into());
        ensure!(!is_newer, "machine {id} was started by a newer release of Blastwall");
        Ok(serde_json::from_value(record).ok().map(|record| Self::with(layout, id, record)))
    }

    fn with(layout: &Layout, id: Id, record: Record) -> Self {
        let base = layout.jails().join(id.to_string());
        Self { id, base, namespace: Mutex::default(), record: Mutex::new(record) }
    }

    pub fn uid(&self) -> u32 {
        self.record.lock().uid
    }

    pub fn kind(&self) -> VmmKind {
        self.record.lock().kind
    }

    pub fn process(&self) -> anyhow::Result<Process> {
        self.record.lock().process.clone().context("the VMM was never started")
    }

    /// The VMM's root, where the jailer expects it.
    pub fn root(&self) -> PathBuf {
        self.base.join(self.kind().name()).join(self.id.to_string()).join("root")
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let root = self.root();
        fs::create_dir_all(&root).context("cannot make the jail")?;
        self.save()?;
        fs::set_permissions(&root, Permissions::from_mode(0o700))?;
        Ok(chown(&root, Some(self.uid()), Some(self.uid()))?)
    }

    pub fn record_process(&self, process: Process) -> anyhow::Result<()> {
        self.record.lock().process = Some(process);
        self.save()
    }

    /// Not synced: what it describes does not outlast a power failure either.
    fn save(&self) -> anyhow::Result<()> {
        let (json, draft) = (serde_json::to_vec(&*self.record.lock())?, self.base.join("draft"));
        fs::write(&draft, json).context("cannot record the machine")?;
        Ok(fs::rename(draft, self.base.join("machine.json"))?)
    }

    /// Its pidfd. An error means that it cannot be told, which is not the same as `None`.
    pub fn running_vmm(&self) -> anyhow::Result<Option<OwnedFd>> {
        let Some(pidfd) = self.vmm()? else { return Ok(None) };
        Ok((!process::exits_within(pidfd.as_fd(), Duration::ZERO)?).then_some(pidfd))
    }

    fn vmm(&self) -> anyhow::Result<Option<OwnedFd>> {
        self.process().map_or(Ok(None), |process| process.find())
    }

    pub fn fence(&self, fenced: bool) -> anyhow::Result<()> {
        let signal = if fenced { Signal::STOP } else { Signal::CONT };
        match self.vmm()?.map(|pidfd| pidfd_send_signal(pidfd, signal)) {
            None | Some(Ok(()) | Err(Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(error).context("cannot signal a VMM"),
        }
    }

    /// Kills the VMM, and waits until it is gone.
    pub fn end(&self) -> anyhow::Result<()> {
        self.namespace.lock().take();
        self.vmm()?.map_or(Ok(()), |pidfd| process::kill(pidfd.as_fd()))
    }

    pub fn share(&self, layout: &Layout, Share { name, source }: &Share) -> anyhow::Result<()> {
        let (data, name) = (layout.data(), name.as_str());
        ensure!(SHARED_NAMES.contains(&name), "{name} is not a file that a jail takes");
        let (dir, path) = match source {
            Source::Blob(blob) => (data.blobs(), blob.as_str().to_owned()),
            Source::Own => (data.machines(), format!("{}/{name}", self.id)),
        };
        let file = open_beneath(&dir, &path, OFlags::RDONLY | OFlags::NONBLOCK)
            .with_context(|| format!("cannot open {path}"))?;
        let stat = rustix::fs::fstat(&file)?;
        ensure!(FileType::from_raw_mode(stat.st_mode).is_file(), "{path} is not a file");
        if let Source::Own = source {
            ensure!(stat.st_uid == layout.installation.uid_base, "{path} is not the daemon's");
            rustix::fs::fchown(&file, None, Some(Gid::from_raw(self.uid())))?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o660))?;
        }
        self.link(&file, name)
    }

    pub fn link(&self, file: impl AsFd, name: &str) -> anyhow::Result<()> {
        let root = fs::File::open(self.root())?;
        rustix::fs::unlinkat(&root, name, AtFlags::empty()).ok();
        rustix::fs::linkat(file, "", &root, name, AtFlags::EMPTY_PATH)
            .with_context(|| format!("cannot link {name} into the jail"))
    }

    pub fn connect(&self, socket: &Name) -> anyhow::Result<OwnedFd> {
        let (root, name, pidfd) = (self.root(), socket.as_str(), self.process()?.open()?);
        let attempt = || {
            let path = open_beneath(&root, name, OFlags::PATH)?;
            // By descriptor, so that the name cannot be swapped and its length does not matter.
            let address = SocketAddrUnix::new(format!("/proc/self/fd/{}", path.as_raw_fd()))?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&socket, &address).map(|()| socket)
        };
        let deadline = Instant::now() + SOCKET_PATIENCE;
        loop {
            match attempt() {
                Err(Errno::NOENT | Errno::CONNREFUSED) if Instant::now() < deadline => {
                    if process::exits_within(pidfd.as_fd(), Duration::from_millis(1))? {
                        bail!("the VMM has exited");
                    }
                }
                result => return result.with_context(|| format!("cannot connect to {name}")),
            }
        }
    }
}

fn open_beneath(dir: &Path, path: &str, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(dir, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
}
