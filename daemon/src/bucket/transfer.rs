//! Streams one object to the bucket or from it. A thread does the files and the compression.

use std::io::Write;
use std::time::Duration;

use bytes::BytesMut;
use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{Error, ObjectStoreExt};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use super::{Bucket, Unavailable, format};
use crate::id::Id;
use crate::metrics::METRICS;

const PIPE_BYTES: usize = 1 << 20;
/// S3 takes 10,000 parts, and some servers only parts of one size.
const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 2;
const SILENCE: Duration = Duration::from_secs(90);
/// Of the directories in which objects are unpacked.
pub const UNPACKING: &str = "unpacking.";

/// What is wrong with an object, which trying again will not mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Spoilt(pub String);

pub async fn patiently<T>(step: impl Future<Output = T>) -> Result<T, Unavailable> {
    let silent = |_| Unavailable(format!("it has not answered for {} s", SILENCE.as_secs()));
    tokio::time::timeout(SILENCE, step).await.map_err(silent)
}

impl Bucket {
    /// Gives the object's location. `fill` writes its entries.
    pub(super) async fn upload(
        &self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<String> {
        let _transfer = self.transfers.acquire().await?;
        let location = format!("{name}.{}", Id::generate());
        let writer =
            BufWriter::with_capacity(self.objects.clone(), Path::from(&*location), PART_BYTES);
        let mut writer = writer.with_max_concurrency(PARTS_AT_ONCE);
        let ((into, mut pipe), key, owned) =
            (tokio::io::duplex(PIPE_BYTES), self.key.clone(), name.to_owned());
        let into = SyncIoBridge::new(into);
        let packing = spawn_blocking(move || format::write(into, (&key, &owned), fill));
        let sent = async {
            loop {
                let mut chunk = BytesMut::with_capacity(PIPE_BYTES / 8);
                match pipe.read_buf(&mut chunk).await? {
                    0 => return packing.await?,
                    count => METRICS.bucket_bytes.with_label_values(&["sent"]).inc_by(count as u64),
                }
                patiently(writer.put(chunk.freeze())).await?.map_err(Unavailable::from)?;
            }
        };
        if let Err(error) = sent.await {
            tokio::spawn(async move { patiently(writer.abort()).await });
            return Err(error);
        }
        patiently(writer.shutdown()).await?.map_err(|error| Unavailable(error.to_string()))?;
        self.store.save_object(name, &location).await.map(|()| location)
    }

    /// Unpacks the object into a new directory in `parent`, and flushes it.
    pub(super) async fn download(
        &self,
        (name, location): (&str, &str),
        parent: &std::path::Path,
    ) -> anyhow::Result<TempDir> {
        let _transfer = self.transfers.acquire().await?;
        let mut chunks = match patiently(self.objects.get(&Path::from(location))).await? {
            Err(Error::NotFound { .. }) => return Err(Spoilt("is not in the bucket".into()).into()),
            found => found.map_err(Unavailable::from)?.into_stream(),
        };
        let dir = TempDir::with_prefix_in(UNPACKING, parent)?;
        let ((mut pipe, from), key, name) =
            (tokio::io::duplex(PIPE_BYTES), self.key.clone(), name.to_owned());
        let from = SyncIoBridge::new(from);
        let unpacking = spawn_blocking(move || {
            format::read(from, (&key, &name), dir.path()).map_err(|error| {
                let cause = error.root_cause().downcast_ref::<std::io::Error>();
                match cause.and_then(std::io::Error::raw_os_error) {
                    // Such as a full disk.
                    Some(_) => error,
                    None => Spoilt(format!("cannot be read from the bucket: {error:#}")).into(),
                }
            })?;
            crate::snapshot::archive::sync_tree(dir.path())?;
            Ok(dir)
        });
        while let Some(chunk) = patiently(chunks.try_next()).await?.map_err(Unavailable::from)? {
            METRICS.bucket_bytes.with_label_values(&["received"]).inc_by(chunk.len() as u64);
            if pipe.write_all(&chunk).await.is_err() {
                break;
            }
        }
        drop(pipe);
        unpacking.await?
    }
}
