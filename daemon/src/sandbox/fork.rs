//! Forks: one snapshot, and a clone of it for each child. Children share its memory's pages.

use std::sync::Arc;

use blastwall_protocol::rest::{self, ForkChild};
use futures::future::join_all;

use super::create::Newborn;
use super::{Caller, Error, Idempotency, Result, Scope, Service, check};
use crate::machine::{Keep, Past, Restore, for_tenant};
use crate::store::Settings;
use crate::{fault, limits};

impl Service {
    /// Each child has a result of its own. The source's failure to be captured is the whole call's.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::Fork,
        once: Option<Idempotency>,
    ) -> Result<Vec<Result<rest::Sandbox>>> {
        caller.need(Scope::Sandboxes)?;
        self.refuse_if_draining(caller)?;
        let count = match (request.count, &request.children) {
            (Some(_), Some(_)) => {
                return Err(Error::Invalid("give either `count` or `children`".into()));
            }
            (_, Some(children)) => children.len(),
            (count, None) => count.unwrap_or(1) as usize,
        };
        let most = limits::FORK_CHILDREN;
        check::require((1..=most).contains(&count), || {
            format!("`count` or `children` must make 1 to {most} children")
        })?;
        check::seconds("ttl_seconds", request.ttl_seconds.flatten())?;
        let wait = self.wait(request.wait_seconds)?;
        let found = self.control(caller, id).await?;
        let reserved = self.reserve_here(caller, once, count).await?;
        let mut made = Vec::new();
        for &child in &reserved.ids {
            made.push(self.made_before(caller, &reserved, child).await?);
        }
        if made.iter().all(Option::is_some) {
            return Ok(made.into_iter().flatten().map(Ok).collect());
        }

        let parent = found.live()?;
        let mut inherited = parent.record.borrow().settings.clone();
        caller.need_secrets_of(&inherited.policy)?;
        parent.account.terms().check_ttl(caller, request.ttl_seconds, None)?;
        self.need_storage(&parent.account, 0).await?;
        inherited.ttl_seconds = request.ttl_seconds.unwrap_or(inherited.ttl_seconds);
        let policy = self.compile(&inherited.policy)?;
        let children = request.children.unwrap_or_else(|| vec![ForkChild::default(); count]);
        let children = children
            .into_iter()
            .map(|child| overlay(&inherited, child))
            .collect::<Result<Vec<_>>>()?;
        let (this, caller) = (self.clone(), caller.clone());
        self.detach(async move {
            // Whole, so that a repeat waits for this even after the caller has left.
            let reserved = Arc::new(reserved);
            let source = parent.ask(|owner| Box::pin(owner.source(Keep::Forking))).await?;
            fault::step("fork.captured").map_err(anyhow::Error::from)?;
            let make = async |((&id, settings), made): ((_, Settings), Option<rest::Sandbox>)| {
                if let Some(made) = made {
                    return Ok(made);
                }
                let size = (source.snapshot.shape, source.snapshot.disk_mib());
                let room = tokio::select! {
                    biased;
                    error = caller.lapsed() => return Err(error),
                    room = this.admit(&parent.account, id, size, wait) => room?,
                };
                let revived = this.revive(&source, Restore::Clone, false);
                let revived = for_tenant(parent.tenant.clone(), revived).await?;
                revived.machine.limit(settings.rates, Past::NoStricter).await?;
                let (tenant, policy, disk_mib) =
                    (parent.tenant.clone(), policy.clone(), source.snapshot.disk_mib());
                let newborn = Newborn {
                    id,
                    tenant,
                    settings,
                    policy,
                    room,
                    revived,
                    disk_mib,
                    snapshot_id: None,
                    reserved: reserved.clone(),
                };
                this.register(newborn, &source.processes).await
            };
            let mut work = Vec::new();
            for child in reserved.ids.iter().zip(children).zip(made) {
                work.push(make(child));
            }
            Ok(join_all(work).await)
        })
        .await
    }
}

fn overlay(inherited: &Settings, child: ForkChild) -> Result<Settings> {
    let mut settings = inherited.clone();
    settings.env.extend(child.env);
    settings.labels.extend(child.labels);
    check::env(&settings.env)?;
    check::labels(&settings.labels).map(|()| settings)
}
