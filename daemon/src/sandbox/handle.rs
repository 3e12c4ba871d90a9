//! What requests share of a sandbox that has not ended. Only its owner changes it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blastwall_protocol::guest::Client;
use blastwall_protocol::rest::State;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::activity::{Activity, Hold};
use super::approval::Desk;
use super::owner::Owner;
use super::policy::Stack;
use super::process::Table;
use super::quota::{Room, Wait};
use super::tenants::Tenant;
use super::{Error, Result, Service};
use crate::egress::Session;
use crate::id::Id;
use crate::journal::Journal;
use crate::snapshot::TemplateInfo;
use crate::store::SandboxRecord;

pub type Job = Box<dyn for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, ()> + Send>;

pub struct Sandbox {
    pub service: Arc<Service>,
    pub id: Id,
    pub tenant: String,
    pub account: Arc<Tenant>,
    /// Holds its processes' output and its synthetic addresses.
    pub dir: PathBuf,
    pub record: watch::Sender<SandboxRecord>,
    /// `None` while requests must not reach the guest.
    pub agent: watch::Sender<Option<Client>>,
    pub egress: Arc<Session>,
    pub journal: Arc<Journal>,
    /// The record's policy, under its ceilings.
    pub policy: watch::Sender<Stack>,
    /// Held while `policy` and the proxy's copy of it change.
    pub restacking: Mutex<()>,
    /// A violation is about to pause or end it.
    pub condemned: AtomicBool,
    /// Cancelled once another node has it. Nothing here may act for it then.
    pub left: CancellationToken,
    /// Held during a move, which new requests wait for.
    pub moving: Activity,
    pub desk: Desk,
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
        let span = tracing::Span::current();
        let job: Job = Box::new(|owner| {
            Box::pin(async { drop(reply.send(work(owner).await)) }.instrument(span))
        });
        self.mailbox.send(job).await.ok();
        answer.await.unwrap_or_else(|_| Err(self.gone()))
    }

    /// The error for a request that finds the owner gone.
    pub fn gone(&self) -> Error {
        if self.left.is_cancelled() {
            return Error::Moved;
        }

        self.record.borrow().ended.clone().map_or(Error::Interrupted, Error::Ended)
    }

    pub fn template(&self) -> Result<TemplateInfo> {
        let template = self.record.borrow().origin.as_ref().map(|origin| origin.template.clone());
        template.ok_or_else(|| self.gone())
    }

    pub fn is_condemned(&self) -> bool {
        self.condemned.load(Ordering::SeqCst)
    }

    pub fn may_wake(&self) -> Result<()> {
        self.account.terms().need_active()?;
        self.record.borrow().paused_for.map_or(Ok(()), |kind| Err(Error::Detained(kind)))
    }

    /// The running guest's agent, after waking the sandbox if it is paused.
    pub async fn reach(&self) -> Result<(Client, Hold)> {
        let _waiting = self.activity.hold();
        loop {
            self.may_wake()?;
            if let Some(agent) = &*self.agent.borrow() {
                // Counted before the owner can withdraw the agent, so a pause waits for it.
                return Ok((agent.clone(), self.activity.transfer()));
            }
            let room = self.queue_for_room(self.service.wait(None)?).await?;
            self.ask(|owner| Box::pin(owner.wake(room))).await?;
        }
    }

    /// Waits for room to run in, unless the sandbox has it, gets it meanwhile, or ends.
    pub async fn queue_for_room(&self, wait: Wait) -> Result<Option<Room>> {
        let mut record = self.record.subscribe();
        let (size, is_work) = {
            let record = record.borrow();
            ((record.shape, record.disk_mib), record.settings.work.is_some())
        };
        // Runs and builds that are under way go on.
        let is_drained = || !is_work && self.service.draining.load(Ordering::Relaxed);
        let room = async {
            if is_drained() {
                return Err(Error::Draining);
            }
            let room = self.service.admit(&self.account, self.id, size, wait).await?;
            // A drain frees room, and does not know of those who queue for it.
            if is_drained() { Err(Error::Draining) } else { Ok(room) }
        };
        let needless = async {
            let lacks_room = |state| matches!(state, State::Pausing | State::Paused);
            record.wait_for(|record| !lacks_room(record.state)).await.ok();
        };
        tokio::select! {
            biased;
            () = needless => Ok(None),
            room = room => room.map(Some),
        }
    }
}
