//! One layer, from the cache or else from the registry. An interrupted download is resumed.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};
use tokio::io::AsyncWriteExt;

use super::session::Session;
use super::transport::Retries;
use super::{Progress, Stage};
use crate::cache::Claim;
use crate::digest::Hasher;
use crate::manifest::Descriptor;
use crate::{Error, LayerCache, Result};

const REPORT_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Download<'a> {
    pub session: &'a Session,
    pub blob: &'a Descriptor,
    pub layer: usize,
    pub layers: usize,
    pub progress: &'a (dyn Fn(Progress) + Send + Sync),
}

/// What has arrived so far, over all attempts.
struct Received {
    file: tokio::fs::File,
    hasher: Hasher,
    bytes: u64,
}

impl Download<'_> {
    pub(super) async fn obtain(&self, cache: &LayerCache, tenant: &str) -> Result<File> {
        let claim =
            Arc::new(cache.claim(tenant, &self.session.reference, &self.blob.digest).await?);
        if let Some(file) = blocking(&claim, Claim::cached).await? {
            self.blob.confirm_size(file.metadata()?.len(), &self.name())?;
            self.report(Stage::Cached, self.blob.size);
            return Ok(file);
        }
        let partial = blocking(&claim, Claim::begin).await?;
        self.fetch_into(partial.as_file().try_clone()?).await?;
        let file = blocking(&claim, |claim| claim.publish(partial)).await?;
        self.report(Stage::Done, self.blob.size);
        Ok(file)
    }

    async fn fetch_into(&self, file: File) -> Result<()> {
        let mut received =
            Received { file: file.into(), hasher: self.blob.digest.hasher(), bytes: 0 };
        let mut retries = Retries::default();
        self.report(Stage::Downloading, 0);
        loop {
            let before = received.bytes;
            match self.attempt(&mut received).await {
                Ok(()) => break,
                // Only the end of the response was lost, and there is no range left to ask for.
                Err(Error::Interrupted(_)) if received.bytes == self.blob.size => break,
                Err(error) => {
                    if received.bytes > before {
                        retries.note_progress();
                    }
                    retries.pause_after(error).await?;
                    self.report(Stage::Retrying, received.bytes);
                }
            }
        }
        received.file.flush().await?;
        self.blob.digest.confirm(&received.hasher.finish(), &self.name())
    }

    async fn attempt(&self, received: &mut Received) -> Result<()> {
        let (name, size) = (self.name(), self.blob.size);
        let mut headers = HeaderMap::new();
        if received.bytes > 0 {
            let range = HeaderValue::try_from(format!("bytes={}-", received.bytes));
            headers.insert(RANGE, range.map_err(io::Error::other)?);
        }
        let path = format!("blobs/{}", self.blob.digest);
        let mut response = self.session.get(&path, headers, &name).await?;
        let mut position =
            start_of(&response).filter(|start| *start <= received.bytes).ok_or_else(|| {
                Error::Registry(format!("the registry sent the wrong range of {name}"))
            })?;
        if let (StatusCode::OK, Some(length)) = (response.status(), response.content_length()) {
            self.blob.confirm_size(length, &name)?;
        }
        let mut reported = Instant::now();
        while let Some(chunk) = self.session.access.chunk(&mut response).await? {
            // A server that ignores the range sends again what we have.
            let known = (received.bytes - position).min(chunk.len() as u64);
            position += chunk.len() as u64;
            if position > size {
                return self.blob.confirm_size(position, &name);
            }
            let new = &chunk[known as usize..];
            received.file.write_all(new).await?;
            received.hasher.update(new);
            received.bytes += new.len() as u64;
            if reported.elapsed() >= REPORT_EVERY {
                reported = Instant::now();
                self.report(Stage::Downloading, received.bytes);
            }
        }
        if received.bytes < size {
            return Err(Error::Interrupted(format!(
                "the download of {name} was interrupted after {} of {size} bytes",
                received.bytes
            )));
        }
        Ok(())
    }

    fn name(&self) -> String {
        format!("layer {} of {}", self.layer, self.layers)
    }

    fn report(&self, stage: Stage, bytes: u64) {
        let (layer, layers, digest) = (self.layer, self.layers, self.blob.digest.clone());
        (self.progress)(Progress { layer, layers, digest, bytes, size: self.blob.size, stage });
    }
}

/// Where in the blob the response's body starts.
fn start_of(response: &Response) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

async fn blocking<T: Send + 'static>(
    claim: &Arc<Claim>,
    work: impl FnOnce(&Claim) -> Result<T> + Send + 'static,
) -> Result<T> {
    let claim = Arc::clone(claim);
    tokio::task::spawn_blocking(move || work(&claim)).await.map_err(io::Error::other)?
}
