//! Reads a run's log across lost connections and restarts of the daemon: each event once, in order.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Run, RunEvent};
use reqwest::Method;
use tokio::time::timeout;

use super::Transcript;
use crate::client::{ApiError, Backoff, Client, Lines};

/// After this much silence, a line is shown without its end.
const UNFINISHED_LINE: Duration = Duration::from_secs(5);

pub struct Log<'a> {
    client: &'a Client,
    id: &'a str,
    follow: bool,
    seen: u64,
    lines: Option<Lines>,
    ended: bool,
}

impl<'a> Log<'a> {
    /// Without `follow`, it stops at what has been written so far.
    pub fn new(client: &'a Client, id: &'a str, follow: bool) -> Self {
        Self { client, id, follow, seen: 0, lines: None, ended: false }
    }

    /// When following, `Ended` is always the last. Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<RunEvent>> {
        let mut backoff = Backoff::default();
        while !self.ended {
            match self.receive().await {
                Ok(Some(RunEvent::Keepalive)) => backoff = Backoff::default(),
                Ok(event) => {
                    self.seen += 1;
                    self.ended = matches!(event, None | Some(RunEvent::Ended { .. }));
                    return Ok(event);
                }
                Err(error) if error.status() == Some(503) || self.client.may_resume(&error) => {
                    backoff.wait(error).await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    async fn receive(&mut self) -> Result<Option<RunEvent>, ApiError> {
        let mut lines = match self.lines.take() {
            Some(lines) => lines,
            None => {
                let Self { client, id, seen, follow, .. } = *self;
                let route = format!("runs/{id}/log?skip={seen}&follow={follow}");
                Lines::open(client, client.request(Method::GET, &route)).await?
            }
        };
        let event = lines.next().await?;
        if event.is_none() && self.follow {
            return Err(ApiError::Cut("the log stopped before the run's end".to_owned()));
        }
        self.lines = Some(lines);
        Ok(event)
    }
}

/// Shows a log as it comes.
pub struct Follower<'a> {
    pub log: Log<'a>,
    pub transcript: Transcript,
}

impl Follower<'_> {
    /// Returns the run if it has ended.
    pub async fn show(&mut self) -> Result<Option<Run>> {
        let (client, id) = (self.log.client, self.log.id);
        loop {
            let mut next = pin!(self.log.next());
            let event = match timeout(UNFINISHED_LINE, &mut next).await {
                Ok(event) => event,
                Err(_) => {
                    self.transcript.flush().await?;
                    next.await
                }
            };
            match event {
                Ok(Some(RunEvent::Ended { run })) => {
                    return self.transcript.flush().await.map(|()| Some(*run));
                }
                Ok(Some(event)) => {
                    if self.transcript.lacks_cell_of(&event) {
                        let run: Run = client.get(&format!("runs/{id}")).await?;
                        self.transcript.name_cells(&run);
                    }
                    self.transcript.show(event).await?;
                }
                Ok(None) => return self.transcript.flush().await.map(|()| None),
                Err(error) => return self.transcript.flush().await.and(Err(error)),
            }
        }
    }
}
