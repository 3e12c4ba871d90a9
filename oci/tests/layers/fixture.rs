//! Layers and images to feed in, and independent views of what comes out.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;

use blastwall_oci::{Digest, Layer, Limits, Merged, Result, merge, read_file};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

pub const MTIME: u64 = 1_700_000_000;
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Asserts that a result is the given kind of error, with all the given words in its message.
macro_rules! refused {
    ($result:expr, $kind:ident $(, $words:expr)*) => {
        match $result {
            Err(blastwall_oci::Error::$kind(why)) => {
                $(assert!(why.contains($words), "{why}");)*
            }
            Err(other) => panic!("another error: {other:?}"),
            Ok(_) => panic!("it was accepted"),
        }
    };
}
pub(crate) use refused;

/// Writes names as they are given, also those that the `tar` crate would refuse.
pub struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        name: impl AsRef<[u8]>,
        data: &[u8],
        edit: impl FnOnce(&mut Header),
    ) -> Self {
        let name = name.as_ref();
        if name.len() > 100 {
            self = self.pax("path", name);
        }
        let mut header = Header::new_gnu();
        let short = &name[..name.len().min(100)];
        header.as_old_mut().name[..short.len()].copy_from_slice(short);
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_mtime(MTIME);
        header.set_size(data.len() as u64);
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, data).unwrap();
        self
    }

    pub fn pax(self, key: &str, value: &[u8]) -> Self {
        self.records(&[(key, value)])
    }

    pub fn records(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    pub fn file(self, name: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, data.as_ref(), |_| {})
    }

    pub fn dir(self, name: &str) -> Self {
        self.entry(EntryType::Directory, name, b"", |_| {})
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, b"", |it| it.set_link_name_literal(target).unwrap())
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, b"", |it| it.set_link_name_literal(target).unwrap())
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress, and in which a misplaced part shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut state = length as u64;
    let next = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    std::iter::repeat_with(next).take(length).collect()
}

pub fn as_file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

pub struct Built {
    dir: TempDir,
    pub path: PathBuf,
    pub merged: Merged,
}

pub fn build(tars: &[Vec<u8>]) -> Result<Built> {
    build_with(None, tars, &Limits::default())
}

pub fn build_with(bottom: Option<&Path>, tars: &[Vec<u8>], limits: &Limits) -> Result<Built> {
    let layers: Vec<_> = tars.iter().map(|tar| Layer::from_file(as_file(tar)).unwrap()).collect();
    build_layers(bottom, &layers, limits)
}

pub fn build_layers(bottom: Option<&Path>, layers: &[Layer], limits: &Limits) -> Result<Built> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("image");
    let merged = merge(bottom, layers, &path, limits, &AtomicBool::new(false));
    assert_eq!(path.exists(), merged.is_ok());
    Ok(Built { dir, path, merged: merged? })
}

impl Built {
    pub fn read(&self, path: &str) -> Option<Vec<u8>> {
        read_file(&self.path, path, 1 << 24).unwrap()
    }

    pub fn check(&self) {
        run(Command::new("fsck.erofs").arg("--extract").arg(&self.path));
    }

    pub fn extract(&self) -> PathBuf {
        let root = self.dir.path().join("root");
        run(Command::new("fsck.erofs")
            .arg(format!("--extract={}", root.display()))
            .arg(&self.path));
        root
    }

    /// What `dump.erofs` says of one inode, with single spaces.
    pub fn stat(&self, path: &str) -> String {
        let text = run(Command::new("dump.erofs").arg(format!("--path={path}")).arg(&self.path));
        Vec::from_iter(String::from_utf8_lossy(&text).split_whitespace()).join(" ") + " "
    }

    /// One line for each name: `dir/`, `link -> target` or `file=content`.
    pub fn listing(&self) -> Vec<String> {
        let lines = contents(&self.extract()).into_iter();
        lines.map(|(name, what)| String::from_utf8_lossy(&[name, what].concat()).into()).collect()
    }
}

pub fn contents(root: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let what = if let Ok(target) = fs::read_link(&path) {
                [b" -> ", target.as_os_str().as_bytes()].concat()
            } else if path.is_dir() {
                pending.push(path.clone());
                b"/".to_vec()
            } else {
                [b"=", &fs::read(&path).unwrap()[..]].concat()
            };
            found.insert(path.strip_prefix(root).unwrap().as_os_str().as_bytes().to_vec(), what);
        }
    }
    found
}

pub fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": Digest::sha256(bytes), "size": bytes.len()})
}

/// An image whose layers are gzipped.
pub struct Sample {
    pub config: Vec<u8>,
    pub blobs: Vec<Vec<u8>>,
    pub manifest: Value,
}

impl Sample {
    pub fn new(tars: &[Vec<u8>]) -> Self {
        Self::with_config(tars, |_| {})
    }

    pub fn with_config(tars: &[Vec<u8>], edit: impl FnOnce(&mut Value)) -> Self {
        let diff_ids: Vec<_> = tars.iter().map(|tar| Digest::sha256(tar)).collect();
        let mut config = json!({
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": {"Env": ["A=b=c"], "User": "app", "WorkingDir": "", "Entrypoint": null, "Cmd": ["sh"]},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        edit(&mut config);
        let config = config.to_string().into_bytes();
        let blobs: Vec<_> = tars.iter().map(|tar| gzip(tar)).collect();
        let layer_type = "application/vnd.oci.image.layer.v1.tar+gzip";
        let manifest = json!({
            "schemaVersion": 2,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": Vec::from_iter(blobs.iter().map(|blob| descriptor(layer_type, blob))),
        });
        Self { config, blobs, manifest }
    }

    pub fn manifest_bytes(&self) -> Vec<u8> {
        self.manifest.to_string().into_bytes()
    }

    pub fn descriptor(&self) -> Value {
        descriptor("application/vnd.oci.image.manifest.v1+json", &self.manifest_bytes())
    }
}
