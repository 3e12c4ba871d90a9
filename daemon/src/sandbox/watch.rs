//! Changes to a guest's files. A watch keeps no sandbox awake, and ends when it pauses.

use blastwall_protocol::guest::{Control, FileOp, Reply};
use blastwall_protocol::rest::WatchEvent;
use futures::{Stream, StreamExt};

use super::files::Exchange;
use super::{Error, FileTarget, Result, Service, view};
use crate::limits;

/// What has not been asked for waits in the guest.
pub struct Watch {
    exchange: Exchange,
    /// Requests to catch up that have had no answer yet.
    unanswered: usize,
}

impl Service {
    pub async fn watch_files(&self, target: FileTarget<'_>, recursive: bool) -> Result<Watch> {
        let (mut exchange, _starting) = self.open_file(target, FileOp::Watch { recursive }).await?;
        exchange.reply().await?;
        Ok(Watch { exchange, unanswered: 0 })
    }
}

impl Watch {
    /// The last event says why it ended.
    pub fn into_events(self) -> impl Stream<Item = WatchEvent> {
        let changes = futures::stream::unfold(Some(self), async |open: Option<Self>| {
            let mut watch = open?;
            match watch.next().await.and_then(|next| next.ok_or_else(|| watch.exchange.misspoke()))
            {
                Ok(event) => Some((event, Some(watch))),
                Err(error) => Some((WatchEvent::End { reason: error.to_string() }, None)),
            }
        });
        futures::stream::iter([WatchEvent::Start]).chain(changes)
    }

    /// Adds all that has changed so far to `events`, until that holds a page. Safe to cancel.
    pub async fn catch_up(&mut self, events: &mut Vec<WatchEvent>) -> Result<()> {
        // A failure shows in the answer, which says more.
        self.exchange.channel.send(&Control::CatchUp).await.ok();
        self.unanswered += 1;
        while self.unanswered > 0 && events.len() < limits::PAGE as usize {
            match self.next().await? {
                Some(event) => events.push(event),
                None => self.unanswered -= 1,
            }
        }
        Ok(())
    }

    /// Completes when the sandbox has paused or ended.
    pub fn cut(&self) -> impl Future<Output = ()> + Send + use<> {
        let agent = self.exchange.agent.clone();
        async move {
            if let Some(agent) = agent {
                agent.closed().await;
            }
        }
    }

    /// `None` for the answer to a request to catch up.
    async fn next(&mut self) -> Result<Option<WatchEvent>, Error> {
        match self.exchange.reply().await? {
            Reply::Change(change) if change.path.0.len() <= 2 * limits::PATH_BYTES => {
                Ok(Some(view::change(change)))
            }
            Reply::Done => Ok(None),
            _ => Err(self.exchange.misspoke()),
        }
    }
}
