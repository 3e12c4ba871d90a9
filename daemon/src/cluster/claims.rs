//! Holds a turn or a share in the database for as long as a value lives.
//!
//! A task of its own takes the claim and gives it back. So a caller that leaves at any moment, or an
//! answer that gets lost, leaves no row behind.

use std::time::Duration;

use anyhow::Context;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::id::Id;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Past this, a release goes on in the background.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Held {
    _keep: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Held {
    /// As dropping it, but others can have it once this returns.
    pub async fn release(self) {
        let Self { _keep, task } = self;
        drop(_keep);
        timeout(RELEASE_PATIENCE, task).await.ok();
    }
}

impl Cluster {
    /// `take` stores the claim under `token`, or gives the reason why it cannot be had now.
    pub async fn claim<R: Send + 'static>(
        &self,
        token: Id,
        take: impl Future<Output = anyhow::Result<Option<R>>> + Send + 'static,
    ) -> anyhow::Result<Result<Held, R>> {
        let (tell, told) = oneshot::channel();
        let held = self.hold(token, async move {
            let outcome = take.await;
            let is_refused = matches!(outcome, Ok(Some(_)));
            tell.send(outcome).ok();
            !is_refused
        });
        Ok(told.await.context("a claim was abandoned")??.map_or(Ok(held), Err))
    }

    /// `taken` says whether the database may have the claim.
    pub fn hold(&self, token: Id, taken: impl Future<Output = bool> + Send + 'static) -> Held {
        let ((_keep, dropped), store) = (oneshot::channel(), self.store.clone());
        let task = tokio::spawn(async move {
            if taken.await {
                dropped.await.ok();
                while store.release_claim(token).await.is_err() {
                    sleep(4 * LONGEST_PAUSE).await;
                }
            }
        });
        Held { _keep, task }
    }

    /// Waits until no other node has the turn of this name.
    pub async fn turn(&self, name: &str) -> anyhow::Result<Held> {
        let mut pause = FIRST_PAUSE;
        loop {
            let (store, name, token) = (self.store.clone(), name.to_owned(), Id::generate());
            let take = async move { Ok((!store.take_turn(&name, token).await?).then_some(())) };
            if let Ok(held) = self.claim(token, take).await? {
                return Ok(held);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
