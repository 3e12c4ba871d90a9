//! `oci:DIR[:TAG]` and `docker-archive:FILE[:TAG]`. The daemon knows an archive by its hash, so one
//! that it has made a template of is not sent again.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{ArchiveSource, CreateTemplate, Template};
use indicatif::HumanBytes;
use ring::digest;

use crate::client::{ApiError, Client};
use crate::console;
use crate::failure::hinted;

pub const SCHEMES: [&str; 2] = ["oci:", "docker-archive:"];

pub async fn submit(
    client: &Client,
    reference: &str,
    mut request: CreateTemplate,
) -> Result<Template> {
    let (path, tag) = split(reference.split_once(':').map_or(reference, |(_, rest)| rest));
    let what = format!("cannot use {}", path.display());
    let (file, sha256) = tokio::task::spawn_blocking(move || open(&path)).await?.context(what)?;
    let mut source = ArchiveSource { upload_id: None, sha256: Some(sha256), tag };
    request.archive = Some(source.clone());
    match client.post("templates", &request).await {
        Err(error)
            if error.downcast_ref().is_some_and(|it: &ApiError| it.is("upload_not_found")) => {}
        known => return known,
    }
    console::say(format!("Uploading {}", HumanBytes(file.metadata()?.len())));
    let upload = client.upload(file).await?.id;
    source.upload_id = Some(upload.clone());
    request.archive = Some(source);
    super::submit_upload(client, &upload, &request).await
}

/// Both a path and a tag may hold colons, so the path is the longest start that exists.
fn split(text: &str) -> (PathBuf, Option<String>) {
    let parts = text.rmatch_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let (path, tag) = [(text, "")]
        .into_iter()
        .chain(parts)
        .find(|(path, _)| Path::new(path).exists())
        .unwrap_or((text, ""));
    (path.into(), (!tag.is_empty()).then(|| tag.to_owned()))
}

fn open(path: &Path) -> Result<(File, String)> {
    if path.metadata()?.is_file() {
        return Ok((File::open(path)?, sha256_file(path)?));
    }
    if !path.join("index.json").is_file() {
        return Err(hinted(
            "it is neither a file nor an OCI layout, which has an index.json",
            "`docker save IMAGE -o FILE` writes an archive for docker-archive:FILE",
        ));
    }
    let packed = tempfile::NamedTempFile::new()?;
    pack(path, BufWriter::new(packed.as_file()))?;
    let hash = sha256_file(packed.path())?;
    Ok((packed.into_file(), hash))
}

fn sha256_file(path: &Path) -> Result<String> {
    let (mut file, mut sum) = (File::open(path)?, digest::Context::new(&digest::SHA256));
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        sum.update(&buffer[..count]);
    }
    Ok(sum.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The same layout always gives the same bytes.
fn pack(layout: &Path, to: impl Write) -> Result<()> {
    let mut names = vec![PathBuf::from("oci-layout"), PathBuf::from("index.json")];
    names.retain(|name| layout.join(name).exists());
    for algorithm in fs::read_dir(layout.join("blobs")).context("cannot read its blobs")? {
        let algorithm = Path::new("blobs").join(algorithm?.file_name());
        // A file manager may have left a file of its own here.
        if layout.join(&algorithm).is_dir() {
            for blob in fs::read_dir(layout.join(&algorithm))? {
                names.push(algorithm.join(blob?.file_name()));
            }
        }
    }
    names.sort();
    let mut archive = tar::Builder::new(to);
    for name in names {
        let (path, mut header) = (layout.join(&name), tar::Header::new_gnu());
        ensure!(path.is_file(), "{} is not a file", name.display());
        let file = File::open(path).with_context(|| format!("cannot read {}", name.display()))?;
        header.set_size(file.metadata()?.len());
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, file)?;
    }
    Ok(archive.into_inner()?.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_starts_where_the_path_that_exists_ends() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a:b");
        fs::write(&path, "").unwrap();
        let parts = |suffix| split(&format!("{}{suffix}", path.display()));
        assert_eq!(parts(""), (path.clone(), None));
        assert_eq!(parts(":app:1.0"), (path.clone(), Some("app:1.0".into())));
    }
}
