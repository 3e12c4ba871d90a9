//! The S3 bucket in which a cluster keeps whatever must outlast a node.
//!
//! An object is never written over. Each upload gets a new location, and counts once the database
//! has that under its name. So a node that has lost its lease cannot replace anything.

mod blobs;
mod collect;
mod format;
mod transfer;
mod trees;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;
use ring::hmac;
use rustls::pki_types::CertificateDer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::Storage;
use crate::snapshot::Blobs;
use crate::store::Store;
use crate::vault::Vault;

/// An object that every node must find, and a setting that says it was written.
const MARK: &str = "cluster";
const MARK_SETTING: &str = "bucket_is_marked.1";
/// Each holds some megabytes and a thread.
const TRANSFERS: usize = 8;

pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    store: Store,
    blobs: Arc<Blobs>,
    key: hmac::Key,
    settings: Storage,
    transfers: Semaphore,
    /// By name, so that nothing is sent or fetched twice at once.
    turns: Mutex<HashMap<String, Weak<Semaphore>>>,
    /// When each local blob was last needed.
    used: Mutex<HashMap<String, SystemTime>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the object storage cannot be used: {0}")]
pub struct Unavailable(String);

impl From<object_store::Error> for Unavailable {
    fn from(error: object_store::Error) -> Self {
        Self(error.to_string())
    }
}

impl Bucket {
    pub async fn open(
        settings: &Storage,
        store: Store,
        blobs: Arc<Blobs>,
        vault: &Vault,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Arc<Self>> {
        let (bucket, prefix) = settings.place()?;
        let s3 = client(settings, roots).with_bucket_name(bucket).build().context("[storage]")?;
        // Clusters that share a bucket must not collect each other's objects.
        let prefix = Path::from(format!("{prefix}/{}", store.database_id().await?));
        Ok(Arc::new(Self {
            objects: Arc::new(PrefixStore::new(s3, prefix)),
            key: hmac::Key::new(hmac::HMAC_SHA256, &vault.derive("bucket")),
            settings: settings.clone(),
            transfers: Semaphore::new(TRANSFERS),
            turns: Mutex::default(),
            used: Mutex::default(),
            store,
            blobs,
        }))
    }

    /// Fails unless this is the bucket that the other nodes use.
    pub async fn check(&self) -> anyhow::Result<()> {
        let mark = Path::from(MARK);
        if self.store.setting_if_any(MARK_SETTING).await?.is_none() {
            let written = self.objects.put(&mark, "blastwall-bucket 1\n".into());
            transfer::patiently(written).await?.map_err(Unavailable::from)?;
            self.store.setting(MARK_SETTING, || Ok(String::new())).await?;
        }
        match transfer::patiently(self.objects.head(&mark)).await? {
            Ok(_) => Ok(()),
            Err(object_store::Error::NotFound { .. }) => {
                bail!("`storage.url` does not hold this cluster's objects")
            }
            Err(error) => Err(Unavailable::from(error).into()),
        }
    }

    async fn turn(&self, name: &str) -> anyhow::Result<OwnedSemaphorePermit> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(name).and_then(Weak::upgrade);
            let turn = turn.unwrap_or_else(|| Arc::new(Semaphore::new(1)));
            turns.insert(name.into(), Arc::downgrade(&turn));
            turn
        };
        Ok(turn.acquire_owned().await?)
    }
}

/// What `settings` leave out comes from the `AWS_*` variables, and then from the host's role.
fn client(settings: &Storage, roots: &[CertificateDer<'static>]) -> AmazonS3Builder {
    // A transfer takes as long as it takes. `patiently` notices one that stands still.
    let options = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
    let roots = roots.iter().filter_map(|root| Certificate::from_der(root).ok());
    let retries = RetryConfig {
        max_retries: 4,
        retry_timeout: Duration::from_secs(10),
        ..Default::default()
    };
    let mut s3 = AmazonS3Builder::from_env()
        .with_client_options(roots.fold(options, ClientOptions::with_root_certificate))
        .with_retry(retries);
    if let Some(endpoint) = &settings.endpoint {
        s3 = s3.with_endpoint(endpoint.trim().trim_end_matches('/'));
    }
    if let Some(region) = &settings.region {
        s3 = s3.with_region(region.trim());
    }
    if let (Some(id), Some(secret)) = (&settings.access_key_id, &settings.secret_access_key) {
        s3 = s3.with_access_key_id(id.trim()).with_secret_access_key(secret.0.trim());
    }
    s3
}
