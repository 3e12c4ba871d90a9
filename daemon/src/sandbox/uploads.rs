//! Bytes that wait for a template or a run to be made from them. They last an hour, or until the
//! daemon stops, so whoever needs them for longer takes a link of its own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blastwall_protocol::rest;
use bytes::Bytes;
use chrono::{DateTime, TimeDelta, Utc};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use ring::digest;
use tokio::io::AsyncWriteExt;

use super::{Caller, Error, Result, Scope, Service, check};
use crate::id::Id;
use crate::limits;
use crate::store::UploadRow;

const LIFETIME: TimeDelta = TimeDelta::hours(1);
const SILENCE: Duration = Duration::from_secs(120);

pub struct Uploads {
    dir: PathBuf,
    held: Mutex<HashMap<Id, Held>>,
}

struct Held {
    tenant: String,
    key: String,
    bytes: u64,
    /// `None` while it arrives.
    whole: Option<(String, DateTime<Utc>)>,
}

/// Removes an upload that did not arrive whole.
struct Arriving<'a>(&'a Uploads, Option<Id>);

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|id| self.0.remove(id));
    }
}

impl Uploads {
    pub fn open(dir: PathBuf) -> std::io::Result<Self> {
        std::fs::read_dir(&dir)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))?;
        Ok(Self { dir, held: Mutex::default() })
    }

    fn path(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    fn remove(&self, id: Id) {
        self.held.lock().remove(&id);
        std::fs::remove_file(self.path(id)).ok();
    }

    pub(super) fn forget(&self, tenant: &str) {
        let own = |(id, held): (&Id, &Held)| (held.tenant == tenant).then_some(*id);
        let own: Vec<_> = self.held.lock().iter().filter_map(own).collect();
        own.into_iter().for_each(|id| self.remove(id));
    }

    pub(super) fn expire(&self) {
        let over = |held: &Held| held.whole.as_ref().is_some_and(|(_, end)| *end <= Utc::now());
        let expired: Vec<_> =
            self.held.lock().iter().filter(|(_, held)| over(held)).map(|(id, _)| *id).collect();
        expired.into_iter().for_each(|id| self.remove(id));
    }

    /// Counts more bytes for an upload, and the upload itself if it is new.
    fn grow(&self, caller: &Caller, id: Id, more: u64, room: Option<u64>) -> Result<()> {
        let mut held = self.held.lock();
        let own = || held.values().filter(|held| held.tenant == caller.tenant);
        if !held.contains_key(&id) && own().count() >= limits::UPLOADS {
            return Err(Error::TooMany(format!("a tenant may have {} uploads", limits::UPLOADS)));
        }
        let total = own().map(|held| held.bytes).sum::<u64>() + more;
        let bounds = [(room, "storage quota leaves"), (Some(limits::UPLOAD_BYTES), "limit is")];
        for (most, what) in bounds {
            if let Some(most) = most.filter(|most| total > *most) {
                let problem = format!("the tenant's {what} {most} bytes for all its uploads");
                return Err(Error::TooLarge(problem));
            }
        }
        let (tenant, key) = (caller.tenant.clone(), caller.key.clone());
        held.entry(id).or_insert(Held { tenant, key, bytes: 0, whole: None }).bytes += more;
        Ok(())
    }

    /// Only the key that sent an upload can see it.
    fn find(&self, caller: &Caller, text: &str) -> Result<(Id, rest::Upload)> {
        let find = || {
            let (id, held) = (text.parse().ok()?, self.held.lock());
            let held =
                held.get(&id).filter(|it| it.tenant == caller.tenant && it.key == caller.key)?;
            let (sha256, expires_at) = held.whole.clone()?;
            Some((id, rest::Upload { id: id.into(), size_bytes: held.bytes, sha256, expires_at }))
        };
        find().ok_or_else(|| Error::UploadNotFound(check::excerpt(text)))
    }
}

/// Its name in the bucket.
fn object(id: Id) -> String {
    format!("uploads/{id}")
}

fn may_upload(caller: &Caller) -> Result<()> {
    let others = [Scope::Templates, Scope::Sandboxes];
    if others.into_iter().any(|scope| caller.has(scope)) {
        Ok(())
    } else {
        caller.need(Scope::Runs)
    }
}

impl Service {
    /// `declared` is the length that the request announced, so that too much is refused at once.
    pub async fn receive_upload<E>(
        &self,
        caller: &Caller,
        declared: Option<u64>,
        body: &mut (impl Stream<Item = Result<Bytes, E>> + Unpin),
    ) -> Result<rest::Upload> {
        may_upload(caller)?;
        let (uploads, id) = (&self.uploads, Id::generate());
        let room = self.storage_left(&caller.tenant).await?;
        let mut counted = declared.unwrap_or(0).min(limits::UPLOAD_BYTES + 1);
        uploads.grow(caller, id, counted, room)?;
        let mut arriving = Arriving(uploads, Some(id));
        let failed =
            |error| Error::from(anyhow::Error::from(error).context("cannot keep an upload"));
        let mut file =
            tokio::fs::File::from_std(std::fs::File::create_new(uploads.path(id)).map_err(failed)?);
        let (mut hash, mut received) = (digest::Context::new(&digest::SHA256), 0);
        while let Some(chunk) =
            tokio::time::timeout(SILENCE, body.next()).await.map_err(|_| Error::BodyCut)?
        {
            let chunk = chunk.map_err(|_| Error::BodyCut)?;
            received += chunk.len() as u64;
            if received > counted {
                uploads.grow(caller, id, received - counted, room)?;
                counted = received;
            }
            hash.update(&chunk);
            file.write_all(&chunk).await.map_err(failed)?;
        }
        file.flush().await.map_err(failed)?;
        let whole = (hex::encode(hash.finish()), Utc::now() + LIFETIME);
        uploads.held.lock().entry(id).and_modify(|held| held.whole = Some(whole));
        let upload = uploads.find(caller, &id.to_string())?.1;
        if let Some(cluster) = &self.cluster {
            cluster.bucket.put_file(&object(id), &uploads.path(id)).await?;
            let row = UploadRow {
                id: id.into(),
                tenant: caller.tenant.clone(),
                key_id: caller.key.clone(),
                bytes: received.cast_signed(),
                sha256: upload.sha256.clone(),
                expires_at: upload.expires_at.timestamp_millis(),
            };
            self.store.add_upload(&row).await?;
        }
        arriving.1 = None;
        Ok(upload)
    }

    /// In a cluster it may have been sent to another node, or deleted there.
    async fn find_upload(&self, caller: &Caller, text: &str) -> Result<(Id, rest::Upload)> {
        if let Some((cluster, id)) = self.cluster.as_ref().zip(text.parse().ok()) {
            let _turn = self.turn_for("upload", text).await;
            let row = self.store.upload(id).await?;
            let row = row.filter(|row| row.tenant == caller.tenant && row.key_id == caller.key);
            let row = row.ok_or_else(|| Error::UploadNotFound(id.into()))?;
            if self.uploads.find(caller, text).is_err() {
                cluster.bucket.get_file(&object(id), &self.uploads.path(id)).await?;
                let whole =
                    DateTime::from_timestamp_millis(row.expires_at).map(|end| (row.sha256, end));
                let held = Held {
                    tenant: row.tenant,
                    key: row.key_id,
                    bytes: row.bytes.cast_unsigned(),
                    whole,
                };
                self.uploads.held.lock().insert(id, held);
            }
        }
        self.uploads.find(caller, text)
    }

    /// Makes `to`, in the data directory, another name for the upload's file.
    pub async fn link_upload(&self, caller: &Caller, id: &str, to: &Path) -> Result<rest::Upload> {
        let (id, upload) = self.find_upload(caller, id).await?;
        match std::fs::hard_link(self.uploads.path(id), to) {
            Err(_) if !self.uploads.path(id).exists() => Err(Error::UploadNotFound(id.into())),
            linked => Ok(linked.map(|()| upload).map_err(anyhow::Error::from)?),
        }
    }

    pub async fn open_upload(&self, caller: &Caller, id: &str) -> Result<std::fs::File> {
        let (id, _) = self.find_upload(caller, id).await?;
        std::fs::File::open(self.uploads.path(id)).map_err(|_| Error::UploadNotFound(id.into()))
    }

    pub async fn delete_upload(&self, caller: &Caller, id: &str) -> Result<()> {
        may_upload(caller)?;
        let here = self.uploads.find(caller, id).map(|(id, _)| self.uploads.remove(id));
        let is_shared = self.cluster.is_some() && self.store.delete_upload(id, &caller.key).await?;
        if is_shared { Ok(()) } else { here }
    }
}
