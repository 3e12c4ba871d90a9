//! Makes this node part of its cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;

use crate::bucket::{Bucket, Unavailable};
use crate::cluster::{Cluster, Link};
use crate::config::Config;
use crate::host::layout::{DataDir, write_whole};
use crate::machine::Machines;
use crate::sandbox::Service;
use crate::store::{NodeRow, Owned, Phase, Store};
use crate::vault::Vault;

/// A node that runs beats within this.
const TWIN_SILENCE: Duration = Duration::from_secs(6);

/// It exists once all that this node had stored on its own is in the bucket.
fn mark(data: &DataDir) -> PathBuf {
    data.database().join("bucket.1")
}

pub struct Joining<'a> {
    pub config: &'a Config,
    pub data: &'a DataDir,
    pub store: &'a Store,
    pub vault: &'a Vault,
    pub roots: &'a [CertificateDer<'static>],
    pub machines: &'a Machines,
    pub link_port: u16,
    pub admin_key: &'a str,
}

impl Joining<'_> {
    /// `None` on a single host.
    pub async fn join(self) -> anyhow::Result<Option<Arc<Cluster>>> {
        let Self { config, data, store, vault, roots, machines, link_port, admin_key } = self;
        let Some((settings, storage)) = config.cluster.as_ref().zip(config.storage.as_ref()) else {
            ensure!(!mark(data).exists(), "this state directory is a node's: add [cluster]");
            return Ok(None);
        };
        for dir in [data.blobs(), data.sandboxes(), data.runs(), data.builds(), data.uploads()] {
            Bucket::clear_unpacked(&dir)?;
        }
        let bucket =
            Bucket::open(storage, store.clone(), machines.blobs.clone(), vault, roots).await?;
        let link = Link::open(store, vault).await?;
        let mut record = machines.describe(settings, settings.address(link_port)?);
        record.admin_key = hex::encode(&vault.derive(&format!("admin {admin_key}"))[..8]);
        // Before the lease is taken, so that a node which never worked is never listed.
        if !mark(data).exists() {
            bucket.check().await.context("[storage]")?;
        }
        refuse_twin(store, &record.address).await?;
        let cluster = Cluster::join(store.clone(), record, link, bucket).await?;
        match cluster.bucket.check().await {
            // A restart during an outage must not cost this node its sandboxes.
            Err(error) if error.is::<Unavailable>() => tracing::warn!("{error}"),
            checked => checked.context("[storage]")?,
        }
        cluster.report().await;
        let (own, directory) = (cluster.record().admin_key, cluster.directory());
        for other in directory.nodes().filter(|it| it.is_present() && it.record.admin_key != own) {
            let name = &other.record.name;
            tracing::warn!("node {name} has another admin.key, so neither key works on all nodes");
        }
        Ok(Some(cluster))
    }
}

/// Two hosts with copies of one state directory would each end the other's sandboxes. The last
/// daemon on this one is gone, so a lease that is still being renewed is a twin's.
async fn refuse_twin(store: &Store, address: &str) -> anyhow::Result<()> {
    let may_be_twin = |row: &NodeRow| {
        row.record.address != address
            && row.record.phase != Phase::Stopped
            && row.silent_ms < TWIN_SILENCE.as_millis() as i64
    };
    let Some(first) = store.node(store.own_node()).await?.filter(may_be_twin) else {
        return Ok(());
    };
    tokio::time::sleep(TWIN_SILENCE).await;
    let beats = store.node(store.own_node()).await?.map(|row| row.beats);
    ensure!(
        beats == Some(first.beats),
        "node {} runs on a copy of this state directory; a new node needs one with only the two keys",
        first.record.name
    );
    Ok(())
}

/// For a single host that has just become a node. Nothing may be collected before.
pub async fn upload_once(service: &Service, data: &DataDir) -> anyhow::Result<()> {
    let Some(cluster) = service.cluster.as_ref().filter(|_| !mark(data).exists()) else {
        return Ok(());
    };
    let uploaded = async {
        service.upload_all().await?;
        for id in service.store.owned(Owned::Run).await? {
            service.push_files(Owned::Run, id.parse()?, data.runs().join(&id)).await?;
        }
        for id in service.store.owned(Owned::Build).await? {
            let log = data.builds().join(format!("{id}.log"));
            if log.exists() {
                cluster.bucket.put_file(&Owned::Build.object(id.parse()?), &log).await?;
            }
        }
        anyhow::Ok(())
    };
    uploaded.await.context("cannot upload what this host has stored")?;
    write_whole(&mark(data), b"", 0o600)
}
