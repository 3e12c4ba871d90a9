//! Builds the API process's parts, each from those below it.

use std::sync::Arc;

use super::Unprivileged;
use super::join::{Joining, upload_once};
use crate::audit::Audit;
use crate::helper::Helper;
use crate::host::layout::{DaemonLock, HelperLock};
use crate::machine::Machines;
use crate::metrics::METRICS;
use crate::pool::Pool;
use crate::sandbox::{Parts, Service, Uploads};
use crate::snapshot::Blobs;
use crate::store::Store;
use crate::template::Templates;
use crate::trust::{self, Authority};
use crate::webhook::Webhook;

/// Also takes up the last daemon's sandboxes. The locks must be kept until the process exits.
pub async fn assemble(
    given: Unprivileged,
) -> anyhow::Result<(Arc<Service>, Helper, (DaemonLock, HelperLock))> {
    let Unprivileged { config, data, egress, .. } = given;
    METRICS.disk.set(data.0.clone()).ok();
    let webhook = Webhook::new(&config.approvals, &given.roots)?;
    let helper = Helper::new(given.helper)?;
    let store = Store::configured(&config, &data.database(), &given.installation).await?;
    let authority = Authority::open(&store, &given.vault, &given.installation).await?;
    egress.set_trust(&authority.certificate_pem, &authority.key_pem, &given.roots)?;
    let trusted = trust::guest_bundle(&given.roots, &authority);
    let machines = Machines::new(
        helper.clone(),
        Blobs::new(data.blobs()),
        data.machines(),
        given.platform,
        given.builds,
    )?;
    let joining = Joining {
        config: &config,
        data: &data,
        store: &store,
        vault: &given.vault,
        roots: &given.roots,
        machines: &machines,
        link_port: given.link_port,
        admin_key: &given.admin_key,
    };
    let cluster = joining.join().await?;
    let bucket = cluster.as_ref().map(|cluster| cluster.bucket.clone());
    let templates =
        Templates::open(machines.clone(), store.clone(), bucket, given.base, trusted, &config)
            .await?;
    let pool = Pool::new(&config, machines.clone(), templates.clone())?;
    let audit = Audit::open(&config, store.clone(), &given.vault, &given.roots).await?;
    let service = Service::new(Parts {
        audit,
        uploads: Uploads::open(data.uploads())?,
        config,
        store,
        machines,
        templates,
        pool,
        egress,
        webhook,
        cluster,
        vault: given.vault,
        dir: data.sandboxes(),
    });
    upload_once(&service, &data).await?;
    service.recover().await?;
    service.start_upkeep().await?;
    Ok((service, helper, given.locks))
}
