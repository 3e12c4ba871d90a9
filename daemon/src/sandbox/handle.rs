//! What requests share of a sandbox that has not ended. Only its owner changes it.

use std::path::PathBuf;
use std::sync::Arc;

use blastwall_protocol::guest::{Client, Reply, Request};
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};

use super::activity::{Activity, Hold};
use super::owner::Owner;
use super::process::Table;
use super::{Error, Result};
use crate::egress::Session;
use crate::id::Id;
use crate::snapshot::TemplateInfo;
use crate::store::SandboxRecord;

pub type Job = Box<dyn for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, ()> + Send>;

pub struct Sandbox {
    pub id: Id,
    pub tenant: String,
    /// Holds its processes' output and its synthetic addresses.
    pub dir: PathBuf,
    pub record: watch::Sender<SandboxRecord>,
    /// `None` while requests must not reach the guest.
    pub agent: watch::Sender<Option<Client>>,
    pub egress: Arc<Session>,
    pub activity: Activity,
    pub processes: Table,
    pub mailbox: mpsc::Sender<Job>,
}

impl Sandbox {
    /// Has the owner do `work` in its turn. Once queued, it is done even if the caller leaves.
    pub async fn ask<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(|owner| Box::pin(async { drop(reply.send(work(owner).await)) }));
        self.mailbox.send(job).await.ok();
        answer.await.unwrap_or_else(|_| Err(self.gone()))
    }

    /// The error for a request that finds the owner gone.
    pub fn gone(&self) -> Error {
        self.record.borrow().ended.clone().map_or(Error::Interrupted, Error::Ended)
    }

    pub fn template(&self) -> Result<TemplateInfo> {
        let template = self.record.borrow().origin.as_ref().map(|origin| origin.template.clone());
        template.ok_or_else(|| self.gone())
    }

    /// The running guest's agent, after waking the sandbox if it is paused.
    pub async fn reach(&self) -> Result<(Client, Hold)> {
        let _waiting = self.activity.hold();
        loop {
            if let Some(agent) = &*self.agent.borrow() {
                // Counted before the owner can withdraw the agent, so a pause waits for it.
                return Ok((agent.clone(), self.activity.transfer()));
            }
            self.ask(|owner| Box::pin(owner.resume())).await?;
        }
    }

    /// Makes a request that has one answer.
    pub async fn call(&self, request: &Request) -> Result<Reply> {
        let (agent, _hold) = self.reach().await?;
        match agent.call(request).await.map_err(Error::on_channel)? {
            Reply::Failed(failure) => Err(Error::Guest(failure)),
            reply => Ok(reply),
        }
    }
}
