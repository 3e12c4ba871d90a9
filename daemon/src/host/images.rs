//! Runs the embedded recipes and caches what they make.
//!
//! An image is a directory named after its recipe's digest. It is built under another name and
//! renamed when whole, so an interrupted build leaves nothing that could be taken for an image.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::checks::missing_tools;
use super::layout::{Layout, write_whole};
use crate::snapshot::{Blob, GuestImage};
use crate::{id, sys};

const VERSION: u32 = 1;
const LIBRARY: &str = include_str!("../../../images/lib.sh");
const BUILD_TOOLS: &[(&str, &str)] = &[
    ("mmdebstrap", "mmdebstrap"),
    ("mkfs.erofs", "erofs-utils"),
    ("cpio", "cpio"),
    ("depmod", "kmod"),
];

pub struct Recipe {
    name: &'static str,
    what: &'static str,
    script: &'static str,
    /// The recipe whose script this one reads.
    extends: Option<&'static Recipe>,
    /// Other files that it reads, by their paths from the script.
    files: &'static [(&'static str, &'static str)],
    tools: &'static [(&'static str, &'static str)],
}

macro_rules! embed {
    ($($path:literal),*) => { &[$(($path, include_str!(concat!("../../../images/", $path)))),*] };
}

pub const KERNEL: Recipe = Recipe {
    name: "kernel",
    what: "the guest kernel",
    script: include_str!("../../../images/kernel.sh"),
    extends: None,
    files: &[],
    tools: BUILD_TOOLS,
};
pub const BASE: Recipe = Recipe {
    name: "base",
    what: "the `base` template's image",
    script: include_str!("../../../images/base.sh"),
    extends: None,
    files: &[],
    tools: BUILD_TOOLS,
};
const NODE: Recipe = Recipe {
    name: "node",
    what: "the `node` template's image",
    script: include_str!("../../../images/node.sh"),
    extends: Some(&BASE),
    files: &[],
    tools: BUILD_TOOLS,
};
const INTERPRETER: Recipe = Recipe {
    name: "interpreter",
    what: "the `code-interpreter-v1` template's image",
    script: include_str!("../../../images/interpreter.sh"),
    extends: Some(&BASE),
    files: embed![
        "interpreter/__init__.py",
        "interpreter/__main__.py",
        "interpreter/cell.py",
        "interpreter/context.py",
        "interpreter/control.sh",
        "interpreter/inside.py",
        "interpreter/kernel.py",
        "interpreter/request.py",
        "interpreter/server.py"
    ],
    tools: BUILD_TOOLS,
};
pub const FIRECRACKER: Recipe = Recipe {
    name: "firecracker",
    what: "the pinned Firecracker release",
    script: include_str!("../../../images/firecracker.sh"),
    extends: None,
    files: &[],
    tools: &[("curl", "curl"), ("tar", "tar")],
};

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    files: BTreeMap<String, Blob>,
}

pub struct Image {
    pub dir: PathBuf,
    index: Index,
}

impl Recipe {
    fn dir_name(&self, args: &[&str]) -> String {
        let extended = self.extends.map_or("", |recipe| recipe.script);
        let mut inputs = format!("{LIBRARY}{extended}{}{args:?}", self.script);
        inputs.extend(self.files.iter().flat_map(|&(path, text)| [path, text]));
        let digest = id::sha256(inputs.as_bytes());
        format!("{}-{}", self.name, &digest[..16])
    }

    /// What a build would lack, unless the image is already cached.
    pub fn lacks(&self, cache: &Path) -> Option<(String, String)> {
        let cached = Image::open(cache.join(self.dir_name(&[]))).is_some();
        missing_tools(if cached { &[] } else { self.tools })
    }

    /// The cached image, built first if need be.
    pub fn ensure(&self, cache: &Path, args: &[&str]) -> anyhow::Result<Image> {
        let usable = fs::create_dir_all(cache)
            .map_err(Into::into)
            .and_then(|()| super::require_trusted(cache));
        usable.with_context(|| format!("cannot use the image directory {}", cache.display()))?;
        let dir = cache.join(self.dir_name(args));
        if let Some(image) = Image::open(dir.clone()) {
            return Ok(image);
        }
        let build = || {
            let lock = File::create(cache.join("build.lock"))?;
            if lock.try_lock().is_err() {
                eprintln!("Waiting for another process that is preparing images");
                lock.lock()?;
            }
            Image::open(dir.clone()).map_or_else(|| self.build(cache, &dir, args), Ok)
        };
        build().with_context(|| format!("cannot prepare {}", self.what))
    }

    fn build(&self, cache: &Path, dir: &Path, args: &[&str]) -> anyhow::Result<Image> {
        if let Some((detail, fix)) = missing_tools(self.tools) {
            bail!("{detail}. {fix}");
        }
        eprintln!("Preparing {}; this happens once", self.what);
        let started = Instant::now();
        let work = cache.join("partial");
        remove_dir(&work)?;
        let (out, scratch) = (work.join("out"), work.join("tmp"));
        fs::create_dir_all(&out)?;
        fs::create_dir_all(&scratch)?;
        fs::write(work.join("lib.sh"), LIBRARY)?;
        fs::write(work.join("recipe.sh"), self.script)?;
        if let Some(recipe) = self.extends {
            fs::write(work.join(format!("{}.sh", recipe.name)), recipe.script)?;
        }
        for (path, text) in self.files {
            let path = work.join(path);
            fs::create_dir_all(path.parent().unwrap_or(&work))?;
            fs::write(path, text)?;
        }

        // In a PID namespace, all that the recipe starts dies with this process.
        let mut command = Command::new("unshare");
        command.args(["--pid", "--mount-proc", "--kill-child", "bash"]);
        command.arg(work.join("recipe.sh")).arg(&out).args(args).env("TMPDIR", &scratch);
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        sys::die_with_parent(&mut command);
        let status = command.status().context("cannot run `unshare`")?;
        let sealed = if status.success() {
            seal(&out)
        } else {
            Err(anyhow::anyhow!("its recipe failed ({status})"))
        };
        if sealed.is_ok() {
            // Snapshots hold their own links to the files of older images.
            for entry in fs::read_dir(cache)?.flatten() {
                if entry.file_name().to_string_lossy().starts_with(&format!("{}-", self.name)) {
                    remove_dir(&entry.path())?;
                }
            }
            fs::rename(&out, dir)?;
        }
        remove_dir(&work)?;
        eprintln!("  took {} s", started.elapsed().as_secs());
        Ok(Image { dir: dir.to_owned(), index: sealed? })
    }
}

fn seal(dir: &Path) -> anyhow::Result<Index> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let file = File::open(&path)?;
        let metadata = file.metadata()?;
        let runnable = metadata.permissions().mode() & 0o100 != 0;
        file.set_permissions(Permissions::from_mode(if runnable { 0o555 } else { 0o444 }))?;
        file.sync_all()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        files.insert(name, Blob::of_digest(&id::sha256_file(&path)?, metadata.len()));
    }
    let index = Index { version: VERSION, files };
    write_whole(&dir.join("image.json"), &serde_json::to_vec(&index)?, 0o444)?;
    Ok(index)
}

fn remove_dir(dir: &Path) -> std::io::Result<()> {
    if dir.exists() { fs::remove_dir_all(dir) } else { Ok(()) }
}

impl Image {
    fn open(dir: PathBuf) -> Option<Self> {
        let index: Index = serde_json::from_slice(&fs::read(dir.join("image.json")).ok()?).ok()?;
        let whole = index.files.iter().all(|(name, blob)| blob.is_whole_at(&dir.join(name)));
        (index.version == VERSION && whole).then_some(Self { dir, index })
    }

    /// Puts one of the image's files among the blobs.
    fn import(&self, name: &str, blobs: &Path) -> anyhow::Result<Blob> {
        let blob = self.index.files.get(name).with_context(|| format!("the image lacks {name}"))?;
        let (source, target) = (self.dir.join(name), blobs.join(&blob.id));
        if !blob.is_whole_at(&target) && fs::hard_link(&source, &target).is_err() {
            let mut copy = tempfile::NamedTempFile::new_in(blobs)?;
            std::io::copy(&mut File::open(&source)?, copy.as_file_mut())?;
            copy.as_file().set_permissions(Permissions::from_mode(0o444))?;
            copy.as_file().sync_all()?;
            copy.persist(target)?;
        }
        Ok(blob.clone())
    }
}

/// The images that the helper builds when they are first used.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum OnDemand {
    Node,
    Interpreter,
}

impl OnDemand {
    /// Where no link can be made among the blobs, the API process copies the file.
    pub fn root(self, cache: &Path, blobs: &Path) -> anyhow::Result<(Blob, File)> {
        let image = match self {
            Self::Node => NODE.ensure(cache, &[])?,
            Self::Interpreter => INTERPRETER.ensure(cache, &[])?,
        };
        let blob = image.index.files.get("root.erofs").context("the image lacks root.erofs")?;
        let path = image.dir.join("root.erofs");
        fs::hard_link(&path, blobs.join(&blob.id)).ok();
        Ok((blob.clone(), File::open(path)?))
    }
}

pub fn build_all(cache: &Path) -> anyhow::Result<()> {
    [KERNEL, BASE, NODE, INTERPRETER]
        .iter()
        .try_for_each(|recipe| recipe.ensure(cache, &[]).map(drop))
}

/// Builds what is missing, and puts the `base` template's files among the blobs.
pub fn base_guest(cache: &Path, layout: &Layout, agent: &[u8]) -> anyhow::Result<GuestImage> {
    ensure!(agent.starts_with(b"\x7fELF"), "the guest agent is not a Linux program");
    let (kernel, base) = (KERNEL.ensure(cache, &[])?, BASE.ensure(cache, &[])?);
    let blobs = layout.data().blobs();
    let mut archive = fs::read(kernel.dir.join("initramfs.cpio"))?;
    append_cpio(&mut archive, "init", 0o100_755, agent);
    append_cpio(&mut archive, "TRAILER!!!", 0, &[]);
    let initramfs = Blob::of_digest(&id::sha256(&archive), archive.len() as u64);
    if !initramfs.is_whole_at(&blobs.join(&initramfs.id)) {
        write_whole(&blobs.join(&initramfs.id), &archive, 0o444)?;
    }
    Ok(GuestImage {
        kernel: kernel.import("vmlinux", &blobs)?,
        initramfs,
        modules: kernel.import("modules.erofs", &blobs)?,
        root: base.import("root.erofs", &blobs)?,
    })
}

/// Adds a member in the `newc` format. The kernel unpacks archives that follow one another.
fn append_cpio(archive: &mut Vec<u8>, name: &str, mode: usize, contents: &[u8]) {
    let align = |archive: &mut Vec<u8>| archive.resize(archive.len().next_multiple_of(4), 0);
    align(archive);
    archive.extend(b"070701");
    for field in [1, mode, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    archive.extend(name.bytes().chain([0]));
    align(archive);
    archive.extend(contents);
    align(archive);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_with_a_short_file_is_not_taken_from_the_cache() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("root.erofs"), b"whole").unwrap();
        assert!(Image::open(dir.path().into()).is_none(), "not sealed yet");
        seal(dir.path()).unwrap();
        assert!(Image::open(dir.path().into()).is_some());
        fs::remove_file(dir.path().join("root.erofs")).unwrap();
        fs::write(dir.path().join("root.erofs"), b"who").unwrap();
        assert!(Image::open(dir.path().into()).is_none());
    }
}
