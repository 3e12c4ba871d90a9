//! The requests about sandboxes that need no new machine.

use blastwall_protocol::guest::{Reply, Request};
use blastwall_protocol::rest::{self, Cause, Page};
use futures::future::{BoxFuture, join_all};

use super::owner::Owner;
use super::service::{Found, end};
use super::{Caller, Error, Result, Scope, Service, check, view};
use crate::limits;
use crate::store::{Paging, SandboxFilter};

impl Service {
    pub async fn inspect(&self, caller: &Caller, id: &str) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Read)?;
        Ok(self.find(caller, id).await?.view())
    }

    pub async fn list(
        &self,
        caller: &Caller,
        filter: &SandboxFilter,
        paging: Paging,
    ) -> Result<Page<rest::Sandbox>> {
        caller.need_within(Scope::Read)?;
        let most = limits::LABEL_FILTERS;
        check::require(filter.labels.len() <= most, || {
            format!("`label` is given more than {most} times")
        })?;
        let records = match caller.sandbox {
            None => self.store.sandboxes(&caller.tenant, filter, view::one_more(paging)).await?,
            Some(id) => {
                let own = self.store.sandbox(&caller.tenant, id).await?;
                let on_page = paging.before.is_none_or(|before| id < before);
                own.into_iter().filter(|record| on_page && filter.admits(record)).collect()
            }
        };
        Ok(view::page(records, paging, |record| record.id, |record| view::sandbox(&record)))
    }

    pub async fn update(
        &self,
        caller: &Caller,
        id: &str,
        change: rest::UpdateSandbox,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Sandboxes)?;
        check::seconds("ttl_seconds", change.ttl_seconds.flatten())?;
        change.labels.as_ref().map_or(Ok(()), check::labels)?;
        let asking = caller.clone();
        self.change(caller, id, move |owner| Box::pin(owner.update(asking, change))).await
    }

    /// Has the owner make a change, and gives the sandbox as that change left it.
    pub(super) async fn change(
        &self,
        caller: &Caller,
        id: &str,
        change: impl for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, Result<()>> + Send + 'static,
    ) -> Result<rest::Sandbox> {
        let sandbox = self.live(caller, id).await?;
        let work = async move {
            sandbox
                .ask(|owner| {
                    Box::pin(async { change(owner).await.map(|()| view::sandbox(&owner.record())) })
                })
                .await
        };
        self.detach(work).await
    }

    /// Safe to repeat.
    pub async fn destroy(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.need_within(Scope::Sandboxes)?;
        match self.find(caller, id).await? {
            Found::Live(sandbox) => {
                caller.need_ceilings_in(&sandbox.record.borrow().settings.ceilings)?;
                end(&sandbox, Cause::User, None).await
            }
            Found::Ended(_) => Ok(()),
        }
    }

    /// Destroys every sandbox that has all these labels, and that the caller may destroy.
    pub async fn destroy_group(
        &self,
        caller: &Caller,
        labels: &[(String, Option<String>)],
    ) -> Result<()> {
        caller.need_within(Scope::Sandboxes)?;
        check::require(!labels.is_empty(), || {
            "`label` is required, to say which sandboxes to destroy".into()
        })?;
        let filter = SandboxFilter { states: Vec::new(), labels: labels.to_vec() };
        let members = self.select(|record| {
            record.tenant == caller.tenant
                && caller.sees(record.id)
                && filter.admits(record)
                && caller.need_ceilings_in(&record.settings.ceilings).is_ok()
        });
        let all = async move {
            let endings =
                join_all(members.iter().map(|sandbox| end(sandbox, Cause::User, None))).await;
            // One that has just moved is found on its new node.
            endings
                .into_iter()
                .filter(|it| !matches!(it, Err(Error::Moved)))
                .collect::<Result<()>>()
        };
        self.detach(all).await?;
        self.destroy_elsewhere(caller, &filter).await
    }

    /// Neither wakes the sandbox nor keeps it awake, so that watching it changes nothing.
    pub async fn metrics(&self, caller: &Caller, id: &str) -> Result<rest::SandboxMetrics> {
        caller.need_within(Scope::Read)?;
        let sandbox = self.find(caller, id).await?.live()?;
        let running = sandbox.ask(|owner| {
            Box::pin(async { Ok(owner.machine().ok().map(|machine| machine.agent.clone())) })
        });
        let answer = running.await?.ok_or(Error::Paused)?.call(&Request::Usage).await;
        let usage = answer.map_err(Error::on_channel).and_then(|reply| match reply {
            Reply::Usage(usage) => Ok(view::usage(usage)),
            Reply::Failed(failure) => Err(Error::Guest(failure)),
            _ => Err(Error::GuestMisbehaved),
        });
        usage.inspect_err(super::violation::check(&sandbox.journal, "a request for its usage"))
    }
}
