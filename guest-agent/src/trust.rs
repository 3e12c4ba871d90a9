//! Adds the host's certificates to the image's trust stores, using no tool of the image.
//!
//! A certificate that a store already has is not added again, so a second boot writes nothing.

use std::collections::HashSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::boot::mounts::make_directory;

/// A link to the image's full bundle, so that certificates which a user installs later count too.
pub const BUNDLE: &str = "/run/blastwall/ca-bundle.pem";

/// The variables through which programs with a store of their own are pointed to [`BUNDLE`].
pub const VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
];

/// Only the host's certificates, for stores that the agent cannot write, such as Java's.
const OWN_BUNDLE: &str = "run/blastwall/host-certificates.pem";

/// The first is made when an image has none of them.
const IMAGE_BUNDLES: [&str; 5] = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
];

/// What distributions rebuild their bundles from. The first is always made, because its package
/// may be installed later.
const ANCHORS: [&str; 4] = [
    "usr/local/share/ca-certificates",
    "etc/pki/ca-trust/source/anchors",
    "etc/pki/trust/anchors",
    "etc/ca-certificates/trust-source/anchors",
];

const LINKS: &str = "etc/ssl/certs";

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

const ANCHOR_PREFIX: &str = "blastwall-";

/// What [`install`] added to an image, so that an image made from it can do without.
pub struct Additions {
    bundles: Vec<PathBuf>,
    certificates: Vec<String>,
}

impl Additions {
    pub fn find(root: &Path) -> Self {
        let anchors = fs::read_dir(root.join(ANCHORS[0])).into_iter().flatten().flatten();
        let own = anchors.map(|entry| entry.path()).filter(|path| is_anchor(path));
        let certificates = own.filter_map(|path| fs::read_to_string(path).ok()).collect();
        Self { bundles: bundles(root), certificates }
    }

    /// The contents of `path` without the additions, if it is a bundle. A copy that the image has
    /// gained since stays.
    pub fn strip(&self, path: &Path) -> Option<Vec<u8>> {
        let bundle = self.bundles.iter().find(|bundle| *bundle == path)?;
        let mut text = fs::read_to_string(bundle).ok()?;
        for certificate in &self.certificates {
            if let Some(start) = text.rfind(certificate) {
                text.replace_range(start..start + certificate.len(), "");
            }
        }
        Some(text.into_bytes())
    }
}

/// Whether `path` has the name of a certificate that the agent wrote, or of a link to one.
pub fn is_anchor(path: &Path) -> bool {
    let stem = path.file_stem().and_then(|stem| stem.to_str()?.strip_prefix(ANCHOR_PREFIX));
    path.extension().is_some_and(|extension| extension == "crt" || extension == "pem")
        && stem.is_some_and(|hash| hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok())
}

fn bundles(root: &Path) -> Vec<PathBuf> {
    let found = IMAGE_BUNDLES.iter().filter_map(|path| root.join(path).canonicalize().ok());
    found.filter(|path| path.is_file()).collect()
}

pub fn install(root: &Path, pem: &str) -> io::Result<()> {
    let mut bundles = bundles(root);
    if bundles.is_empty() {
        bundles.push(root.join(IMAGE_BUNDLES[0]));
    }
    for bundle in &bundles {
        extend(root, bundle, pem)?;
    }
    write(&root.join(OWN_BUNDLE), pem.as_bytes())?;
    link_once(&bundles[0], &root.join(BUNDLE.trim_start_matches('/')))
}

fn link_once(target: &Path, link: &Path) -> io::Result<()> {
    match symlink(target, link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}

fn extend(root: &Path, bundle: &Path, pem: &str) -> io::Result<()> {
    let mut contents = if bundle.is_file() { fs::read(bundle)? } else { Vec::new() };
    let mut known: HashSet<_> = bodies(&String::from_utf8_lossy(&contents)).map(compact).collect();
    let missing: Vec<_> = bodies(pem).filter(|body| known.insert(compact(body))).collect();
    if missing.is_empty() && bundle.is_file() {
        return Ok(());
    }
    if contents.last().is_some_and(|&last| last != b'\n') {
        contents.push(b'\n');
    }
    for body in missing {
        let certificate = format!("{BEGIN}{body}{END}\n");
        anchor(root, &certificate)?;
        contents.extend(certificate.bytes());
    }
    write(bundle, &contents)
}

fn anchor(root: &Path, certificate: &str) -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    certificate.hash(&mut hasher);
    let name = format!("{ANCHOR_PREFIX}{:016x}.crt", hasher.finish());
    // As `update-ca-certificates` would. Debian fills Java's store from these links.
    let link = root.join(LINKS).join(&name).with_extension("pem");
    make_directory(root.join(LINKS))?;
    link_once(&Path::new("/").join(ANCHORS[0]).join(&name), &link)?;
    ANCHORS
        .iter()
        .filter(|&&directory| directory == ANCHORS[0] || root.join(directory).is_dir())
        .try_for_each(|directory| write(&root.join(directory).join(&name), certificate.as_bytes()))
}

/// Whole or not at all: one cut-off certificate makes OpenSSL refuse the entire bundle.
fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), make_directory)?;
    let partial = path.with_extension("partial");
    fs::write(&partial, contents)?;
    fs::rename(partial, path)
}

fn bodies(pem: &str) -> impl Iterator<Item = &str> {
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0))
}

fn compact(body: &str) -> String {
    body.split_ascii_whitespace().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn certificate(body: &str) -> String {
        format!("{BEGIN}\n{body}\n{END}\n")
    }

    fn bundle(root: &Path) -> String {
        fs::read_to_string(root.join(&BUNDLE[1..])).unwrap()
    }

    #[test]
    fn each_certificate_is_added_once() {
        let root = tempfile::tempdir().unwrap();
        let public = certificate("AAAA\r\nBBBB");
        write(&root.path().join(IMAGE_BUNDLES[1]), public.trim_end().as_bytes()).unwrap();
        for _ in 0..2 {
            install(root.path(), &(certificate("AAAABBBB") + &certificate("CCCC"))).unwrap();
        }
        assert_eq!(bundle(root.path()), public + &certificate("CCCC"));
        assert_eq!(fs::read_dir(root.path().join(ANCHORS[0])).unwrap().count(), 1);
    }

    #[test]
    fn what_was_added_can_be_taken_out_again() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().canonicalize().unwrap().join(IMAGE_BUNDLES[0]);
        write(&path, certificate("AAAA").as_bytes()).unwrap();
        install(root.path(), &(certificate("AAAA") + &certificate("CCCC"))).unwrap();
        let additions = Additions::find(root.path());
        assert_eq!(additions.strip(&path).unwrap(), certificate("AAAA").as_bytes());
        assert_eq!(additions.strip(&path.with_extension("pem")), None);
    }

    #[test]
    fn an_empty_image_gets_a_bundle() {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), &certificate("CCCC")).unwrap();
        assert_eq!(bundle(root.path()), certificate("CCCC"));
    }
}
