//! Pulls from a registry, by the OCI distribution protocol. Dropping a future cancels its work.

mod auth;
mod download;
mod progress;
mod session;
mod transport;

use futures::{StreamExt, TryStreamExt, stream};

pub use self::auth::Credentials;
use self::download::Download;
pub use self::progress::{Progress, Stage};
use self::session::Session;
pub use self::transport::{Access, Vet};
use crate::image::parse_config;
use crate::manifest::{Descriptor, Document, choose_platform};
use crate::{Digest, Image, Layer, LayerCache, Limits, Reference, Result};

const PARALLEL_LAYERS: usize = 3;
const MANIFEST: &str = "the image's manifest";
const CONFIG: &str = "the image's configuration";

/// An image whose manifest and configuration are verified, and whose layers can be pulled.
pub struct RemoteImage {
    session: Session,
    image: Image,
    /// Each with its `diff_id`.
    layers: Vec<(Descriptor, Digest)>,
}

impl RemoteImage {
    pub async fn resolve(access: Access, reference: &Reference, limits: &Limits) -> Result<Self> {
        let session = Session::new(access, reference)?;
        let (digest, mut document) = named_document(&session, limits).await?;
        let (mut manifest_digest, mut depth) = (digest.clone(), 0);
        let manifest = loop {
            let chosen = match document {
                Document::Manifest(manifest) => break manifest,
                Document::Index(entries) => choose_platform(&entries, depth)?,
            };
            let (bytes, _) =
                session.document(&format!("manifests/{}", chosen.digest), MANIFEST).await?;
            chosen.verify(&bytes, MANIFEST)?;
            document = Document::parse(&bytes, limits)?;
            manifest_digest = chosen.digest;
            depth += 1;
        };
        let (bytes, _) =
            session.document(&format!("blobs/{}", manifest.config.digest), CONFIG).await?;
        manifest.config.verify(&bytes, CONFIG)?;
        let (config, diff_ids) = parse_config(&bytes, manifest.layers.len())?;
        let image =
            Image { digest, manifest_digest, config_digest: manifest.config.digest, config };
        Ok(Self { session, image, layers: manifest.layers.into_iter().zip(diff_ids).collect() })
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The layers, lowest first. The cache gives `tenant` only what it pulled from this repository.
    pub async fn pull(
        &self,
        cache: &LayerCache,
        tenant: &str,
        progress: &(dyn Fn(Progress) + Send + Sync),
    ) -> Result<Vec<Layer>> {
        let mut downloads = Vec::new();
        for (index, (blob, diff_id)) in self.layers.iter().enumerate() {
            let (session, layers) = (&self.session, self.layers.len());
            let download = Download { session, blob, layer: index + 1, layers, progress };
            downloads.push(async move {
                let layer = Layer::from_file(download.obtain(cache, tenant).await?)?;
                Result::<_>::Ok((index, Layer { diff_id: Some(diff_id.clone()), ..layer }))
            });
        }
        let mut layers: Vec<_> =
            stream::iter(downloads).buffer_unordered(PARALLEL_LAYERS).try_collect().await?;
        layers.sort_by_key(|(index, _)| *index);
        Ok(layers.into_iter().map(|(_, layer)| layer).collect())
    }
}

/// The index or manifest that the reference names, and its digest.
async fn named_document(session: &Session, limits: &Limits) -> Result<(Digest, Document)> {
    if let Some(pinned) = session.reference.digest() {
        let (bytes, _) = session.document(&format!("manifests/{pinned}"), MANIFEST).await?;
        pinned.verify(&bytes, MANIFEST)?;
        return Ok((pinned.clone(), Document::parse(&bytes, limits)?));
    }
    let tag = session.reference.tag().unwrap_or("latest");
    let (bytes, stated) = session.document(&format!("manifests/{tag}"), MANIFEST).await?;
    // Parsed first: schema 1 has a digest of another kind, and should be refused by name.
    let document = Document::parse(&bytes, limits)?;
    if let Some(stated) = &stated {
        stated.verify(&bytes, MANIFEST)?;
    }
    Ok((stated.unwrap_or_else(|| Digest::sha256(&bytes)), document))
}
