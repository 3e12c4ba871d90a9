//! Images in a tar file: what `docker save` writes, old or new, and OCI layouts.

mod members;
mod select;

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use self::members::Members;
use self::select::select;
use crate::error::stop_if;
use crate::image::parse_config;
use crate::manifest::{Descriptor, Document, choose_platform, parse_json};
use crate::{Digest, Error, Image, Layer, Limits, Result};

/// Finds the image that `tag` names, or the only one. Blocks.
///
/// An archive that is compressed as a whole is first expanded into an unnamed file in `scratch`.
pub fn read_archive(
    file: File,
    tag: Option<&str>,
    scratch: &Path,
    limits: &Limits,
    cancel: &AtomicBool,
) -> Result<(Image, Vec<Layer>)> {
    let members = Members::list(file, scratch, limits, cancel);
    let archive =
        Archive { members: members.map_err(|error| error.within("the archive"))?, limits, cancel };
    // Newer Docker writes both. Its index may list platforms whose blobs were not saved.
    if archive.members.has("manifest.json") {
        archive.saved_image(tag)
    } else if archive.members.has("index.json") {
        archive.layout_image(tag)
    } else {
        Err(Error::BadImage(
            "the archive has neither `manifest.json` nor `index.json` at its top; make it with `docker save`, or with `tar -C LAYOUT -cf FILE .`".into(),
        ))
    }
}

struct Archive<'a> {
    members: Members,
    limits: &'a Limits,
    cancel: &'a AtomicBool,
}

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Archive<'_> {
    fn saved_image(&self, tag: Option<&str>) -> Result<(Image, Vec<Layer>)> {
        let entries: Vec<Saved> =
            parse_json(&self.members.document("manifest.json")?, "the archive's `manifest.json`")?;
        let entries = select(entries, tag, |entry| entry.repo_tags.clone().unwrap_or_default())?;
        // One tag may stand for several platforms, which only their configurations tell apart.
        let mut outcome = Err(select::empty());
        for entry in &entries {
            stop_if(self.cancel)?;
            match (self.open_saved(entry), &outcome) {
                (Ok(_), Ok(_)) => return Err(select::ambiguous(&[])),
                (Err(_), Ok(_)) => {}
                (next, Err(_)) => outcome = next,
            }
        }
        outcome
    }

    fn open_saved(&self, entry: &Saved) -> Result<(Image, Vec<Layer>)> {
        let names = entry.layers.as_deref().unwrap_or_default();
        self.limits.admit_layer_count(names.len())?;
        let bytes = self.members.document(&entry.config)?;
        if let Some(stated) = digest_in_name(&entry.config) {
            stated.verify(&bytes, "the image's configuration")?;
        }
        let (config, diff_ids) = parse_config(&bytes, names.len())?;
        let layers = names.iter().zip(diff_ids).map(|(name, diff_id)| {
            Ok(Layer { stored: self.members.file(name)?, diff_id: Some(diff_id) })
        });
        let layers = layers.collect::<Result<Vec<_>>>()?;
        self.limits.admit_download(layers.iter().map(|layer| layer.stored.length()))?;
        let id = Digest::sha256(&bytes);
        Ok((
            Image { digest: id.clone(), manifest_digest: id.clone(), config_digest: id, config },
            layers,
        ))
    }

    fn layout_image(&self, tag: Option<&str>) -> Result<(Image, Vec<Layer>)> {
        let index = Document::parse(&self.members.document("index.json")?, self.limits)?;
        let Document::Index(mut entries) = index else {
            return Err(Error::BadImage("the archive's `index.json` is not an index".into()));
        };
        entries.retain(|entry| !entry.is_attestation());
        if tag.is_none() {
            // One image under several tags leaves nothing to choose.
            entries.dedup_by(|one, other| one.digest == other.digest);
        }
        let mut entries = select(entries, tag, |entry| {
            let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
            keys.into_iter().filter_map(|key| entry.annotation(key)).map(String::from).collect()
        })?;
        if entries.iter().filter(|entry| entry.platform.is_none()).count() > 1 {
            return Err(select::ambiguous(&[]));
        }
        let mut depth = 0;
        let (digest, manifest) = loop {
            let chosen = choose_platform(&entries, depth)?;
            match Document::parse(&self.blob(&chosen, "the image's manifest")?, self.limits)? {
                Document::Index(inner) => entries = inner,
                Document::Manifest(manifest) => break (chosen.digest, manifest),
            }
            depth += 1;
        };
        let bytes = self.blob(&manifest.config, "the image's configuration")?;
        let (config, diff_ids) = parse_config(&bytes, manifest.layers.len())?;
        let layers = manifest.layers.iter().zip(diff_ids).map(|(blob, id)| self.layer(blob, id));
        let layers = layers.collect::<Result<_>>()?;
        let config_digest = manifest.config.digest;
        Ok((Image { manifest_digest: digest.clone(), digest, config_digest, config }, layers))
    }

    fn blob(&self, blob: &Descriptor, what: &str) -> Result<Vec<u8>> {
        let bytes = self.members.document(&blob_name(&blob.digest))?;
        blob.verify(&bytes, what)?;
        Ok(bytes)
    }

    fn layer(&self, blob: &Descriptor, diff_id: Digest) -> Result<Layer> {
        let stored = self.members.file(&blob_name(&blob.digest))?;
        blob.confirm_size(stored.length(), "a layer")?;
        let found = blob.digest.hasher().consume(stored.clone(), || stop_if(self.cancel))?;
        blob.digest.confirm(&found, "a layer")?;
        Ok(Layer { stored, diff_id: Some(diff_id) })
    }
}

fn blob_name(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.hex())
}

/// Tools name a configuration `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX`.
fn digest_in_name(name: &str) -> Option<Digest> {
    let hex = name.trim_end_matches(".json").rsplit(['/', ':']).next()?;
    format!("sha256:{hex}").parse().ok()
}
