//! The state directory: its locks, its range of user ids, its keys and who owns what in it.
//!
//! Root owns everything but the directories under `data`, so the API process can neither change a
//! program that root runs nor swap a directory that root works in for a link.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use serde::{Deserialize, Serialize};

use crate::{id, sys};

const VERSION: u32 = 1;
pub const UID_RANGE: u32 = 65536;
/// The start of the ids that systemd and the distributions leave unassigned.
const FIRST_UID: u32 = 0x7000_0000;
const UID_RANGES: u32 = 4094;
const RUN_DIR: &str = "/run/blastwall";
const LAYOUT_FILE: &str = "layout.json";
/// A file that exists for as long as a restore is not whole.
pub const UNFINISHED_RESTORE: &str = "unfinished-restore";

#[derive(Debug, thiserror::Error)]
#[error("another daemon is using the state directory {}", .0.display())]
pub struct InUse(PathBuf);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    version: u32,
    pub id: String,
    /// The API process's uid and gid. Machines take the ones above it.
    pub uid_base: u32,
    /// After a restore, the name that the database has for the installation that it came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    node: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub root: PathBuf,
    pub installation: Installation,
}

/// Held by the API process.
pub struct DaemonLock(#[expect(dead_code, reason = "held, never read")] File);
/// Held by both processes, so the next daemon waits for this one's helper to finish.
pub struct HelperLock(#[expect(dead_code, reason = "held, never read")] [File; 2]);

/// The API process's view of the directories that it owns.
#[derive(Clone, Debug)]
pub struct DataDir(pub PathBuf);

impl DataDir {
    pub fn database(&self) -> PathBuf {
        self.0.join("db")
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub fn machines(&self) -> PathBuf {
        self.0.join("machines")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.0.join("sandboxes")
    }

    pub fn uploads(&self) -> PathBuf {
        self.0.join("uploads")
    }

    pub fn builds(&self) -> PathBuf {
        self.0.join("builds")
    }

    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }
}

impl Layout {
    pub fn claim(dir: &Path) -> anyhow::Result<(Self, DaemonLock, HelperLock)> {
        let context = || format!("cannot use the state directory {}", dir.display());
        fs::create_dir_all(dir).with_context(context)?;
        let root = dir.canonicalize().with_context(context)?;
        super::require_trusted(&root).with_context(context)?;
        let Some(daemon_lock) = lock(&root.join("daemon.lock"), Duration::ZERO)? else {
            bail!(InUse(root));
        };
        let helper_lock = lock(&root.join("helper.lock"), Duration::from_secs(60))?
            .context("the previous daemon's helper is still running after a minute")?;
        ensure!(
            !root.join(UNFINISHED_RESTORE).exists(),
            "a restore into {} did not finish; empty that directory, and restore again",
            root.display()
        );
        let (installation, uid_lock) = Installation::open(&root.join(LAYOUT_FILE))?;
        let layout = Self { root, installation };
        layout.make_directories().with_context(context)?;
        Ok((layout, DaemonLock(daemon_lock), HelperLock([helper_lock, uid_lock])))
    }

    /// A state directory that exists, and that a daemon may be using.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let open = || {
            let root = dir.canonicalize()?;
            super::require_trusted(&root)?;
            ensure!(!root.join(UNFINISHED_RESTORE).exists(), "a restore into it did not finish");
            Ok(Self { installation: Installation::read(&root.join(LAYOUT_FILE))?, root })
        };
        open().with_context(|| format!("cannot use the state directory {}", dir.display()))
    }

    pub fn lock_for_backup(&self) -> anyhow::Result<File> {
        lock(&self.root.join("backup.lock"), Duration::ZERO)?
            .with_context(|| format!("another backup of {} is under way", self.root.display()))
    }

    /// Makes the records that a database has for `node` this installation's.
    pub fn take_over_node(&mut self, node: &str) -> anyhow::Result<()> {
        self.installation.node = Some(node.into());
        write_whole(&self.root.join(LAYOUT_FILE), &serde_json::to_vec(&self.installation)?, 0o644)
    }

    pub fn data(&self) -> DataDir {
        DataDir(self.root.join("data"))
    }

    pub fn jails(&self) -> PathBuf {
        self.root.join("jails")
    }

    pub fn vmm_builds(&self) -> PathBuf {
        self.root.join("vmm")
    }

    fn make_directories(&self) -> io::Result<()> {
        let (user, data) = (self.installation.uid_base, self.data());
        let make = |dir: PathBuf, mode, uid, gid| {
            fs::create_dir_all(&dir)?;
            chown(&dir, Some(uid), Some(gid))?;
            fs::set_permissions(&dir, Permissions::from_mode(mode))
        };
        make(self.jails(), 0o700, 0, 0)?;
        make(self.vmm_builds(), 0o700, 0, 0)?;
        make(data.0.clone(), 0o750, 0, user)?;
        [data.database(), data.blobs(), data.machines(), data.sandboxes()]
            .into_iter()
            .chain([data.uploads(), data.builds(), data.layers(), data.runs()])
            .try_for_each(|dir| make(dir, 0o700, user, user))
    }

    /// The key in the file `name`, made at the first start.
    pub fn key(&self, name: &str, prefix: &str) -> anyhow::Result<String> {
        let path = self.root.join(name);
        if !path.exists() {
            let key = format!("{prefix}{}\n", hex::encode(id::random::<32>()));
            write_whole(&path, key.as_bytes(), 0o600)?;
        }
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        let key = text.trim_start_matches('\u{feff}').trim();
        ensure!(key.len() >= 32, "the key in {} is shorter than 32 characters", path.display());
        Ok(key.to_owned())
    }

    pub fn publish_address(&self, url: &str) -> anyhow::Result<()> {
        write_whole(&self.root.join("address"), format!("{url}\n").as_bytes(), 0o644)
    }

    /// Becomes the API process's user. If a directory above the state is closed to that user, as a
    /// home often is, the data is first bound to an open path in a private mount namespace.
    pub fn drop_root(&self) -> anyhow::Result<DataDir> {
        let open = |dir: &Path| dir.metadata().is_ok_and(|m| m.permissions().mode() & 0o001 != 0);
        let mut data = self.data();
        if !self.root.ancestors().all(open) {
            let view = Path::new(RUN_DIR).join("data");
            fs::create_dir_all(&view)?;
            sys::unshare(sys::Namespace::Mount)?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount_bind(&data.0, &view)?;
            data = DataDir(view);
        }
        std::env::set_current_dir("/")?;
        sys::become_user(self.installation.uid_base)?;
        Ok(data)
    }
}

impl Installation {
    /// Its name in the database.
    pub fn node(&self) -> &str {
        self.node.as_ref().unwrap_or(&self.id)
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice::<Self>(&fs::read(path)?)?);
        let this = read().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            this.version <= VERSION,
            "{} has version {}, from a newer release of Blastwall",
            path.display(),
            this.version
        );
        Ok(this)
    }

    fn open(path: &Path) -> anyhow::Result<(Self, File)> {
        fs::create_dir_all(RUN_DIR).with_context(|| format!("cannot make {RUN_DIR}"))?;
        let lock_range = |base, wait| lock(&range_lock(base), wait);
        if path.exists() {
            let this = Self::read(path)?;
            let lock = lock_range(this.uid_base, Duration::from_secs(1))?.with_context(|| {
                format!("another daemon uses the user ids that {} names", path.display())
            })?;
            return Ok((this, lock));
        }
        for _ in 0..UID_RANGES {
            let uid_base = FIRST_UID + u32::from_le_bytes(id::random()) % UID_RANGES * UID_RANGE;
            // A lock file marks a range as taken even while its daemon is down and its VMs run on.
            if !range_lock(uid_base).exists()
                && let Some(lock) = lock_range(uid_base, Duration::ZERO)?
            {
                let this = Self {
                    version: VERSION,
                    id: hex::encode(id::random::<4>()),
                    uid_base,
                    node: None,
                };
                write_whole(path, &serde_json::to_vec(&this)?, 0o644)?;
                return Ok((this, lock));
            }
        }
        bail!("no range of user ids is free; remove the lock files of unused ones in {RUN_DIR}")
    }
}

fn range_lock(uid_base: u32) -> PathBuf {
    Path::new(RUN_DIR).join(format!("uid-{uid_base}.lock"))
}

/// Frees the user ids of a state directory that is about to be deleted.
pub fn release_uid_range(state_dir: &Path) {
    let json = fs::read(state_dir.join(LAYOUT_FILE)).unwrap_or_default();
    if let Ok(Installation { uid_base, .. }) = serde_json::from_slice(&json) {
        fs::remove_file(range_lock(uid_base)).ok();
    }
}

/// Takes an exclusive lock, or gives `None` if it is still held after `wait`.
fn lock(path: &Path, wait: Duration) -> anyhow::Result<Option<File>> {
    use std::os::unix::fs::OpenOptionsExt;
    let file = File::options().create(true).append(true).mode(0o600).open(path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let deadline = Instant::now() + wait;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(fs::TryLockError::Error(error)) => return Err(error.into()),
            Err(_) if Instant::now() >= deadline => return Ok(None),
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

/// Writes a file so that a crash leaves the old contents or the new, never a part.
pub fn write_whole(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let dir = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
