//! Files in a guest. Contents are streamed, never held.

use std::pin::pin;

use blastwall_protocol::guest::{
    Channel, Control, Entry, FileOp, Frame, GuestPath, Reply, Request,
};
use blastwall_protocol::rest;
use bytes::Bytes;
use futures::{Stream, StreamExt};

use super::{Caller, Error, Hold, Result, Service, check, view};
use crate::limits;

/// A path in a sandbox, and whose rights apply to it.
pub struct FileTarget<'a> {
    pub caller: &'a Caller,
    pub sandbox: &'a str,
    pub path: GuestPath,
    pub user: Option<String>,
}

pub struct Download {
    channel: Channel,
    _hold: Hold,
}

impl Service {
    async fn open_file(&self, target: FileTarget<'_>, op: FileOp) -> Result<(Channel, Hold)> {
        let FileTarget { caller, sandbox, path, user } = target;
        check::not_empty("path", &path.0, limits::PATH_BYTES)?;
        user.as_ref()
            .map_or(Ok(()), |user| check::not_empty("user", user.as_bytes(), limits::USER_BYTES))?;
        let sandbox = self.live(caller, sandbox).await?;
        let (agent, hold) = sandbox.reach().await?;
        let template = sandbox.template()?;
        let (user, cwd) = (user.unwrap_or(template.user), template.cwd.map(GuestPath::new));
        let channel = agent.open(&Request::File { user, cwd, path, op }).await;
        Ok((channel.map_err(Error::on_channel)?, hold))
    }

    /// For `Stat`, `MakeDir` and `Move`.
    pub async fn file_entry(&self, target: FileTarget<'_>, op: FileOp) -> Result<rest::FileInfo> {
        let (mut channel, _hold) = self.open_file(target, op).await?;
        Ok(view::file(entry(&mut channel).await?))
    }

    /// For `Read` and `Pack`.
    pub async fn download(&self, target: FileTarget<'_>, op: FileOp) -> Result<Download> {
        let (mut channel, _hold) = self.open_file(target, op).await?;
        entry(&mut channel).await?;
        Ok(Download { channel, _hold })
    }

    /// For `Write` and `Unpack`.
    pub async fn upload<E>(
        &self,
        target: FileTarget<'_>,
        op: FileOp,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<()> {
        let (channel, _hold) = self.open_file(target, op).await?;
        let (mut sender, mut receiver) = channel.split();
        let send = async {
            let mut body = pin!(body.map(|chunk| chunk.map_err(|_| Error::BodyCut)));
            while let Some(chunk) = body.next().await {
                if sender.send_data(&chunk?).await.is_err() {
                    return Ok(());
                }
            }
            sender.send(&Control::End).await.ok();
            Ok::<_, Error>(())
        };
        // The guest may refuse at any point. Its answer then says more than a failed send does.
        let answer = tokio::select! {
            answer = receiver.recv() => answer,
            Err(error) = send => return Err(error),
        };
        match reply(answer)? {
            Reply::Done => Ok(()),
            _ => Err(Error::GuestMisbehaved),
        }
    }
}

impl Download {
    /// Ends with an error, not quietly, if the contents are cut short.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes>> {
        futures::stream::try_unfold(self, |mut this| async move {
            match this.channel.recv().await {
                Ok(Frame::Data(data)) => Ok(Some((data, this))),
                other => {
                    (reply(other)? == Reply::End).then_some(None).ok_or(Error::GuestMisbehaved)
                }
            }
        })
    }
}

pub(super) fn reply(frame: std::io::Result<Frame<Reply>>) -> Result<Reply> {
    match frame.map_err(Error::on_channel)? {
        Frame::Message(Reply::Failed(failure)) => Err(Error::Guest(failure)),
        Frame::Message(reply) => Ok(reply),
        Frame::Data(_) | Frame::Output { .. } => Err(Error::GuestMisbehaved),
    }
}

async fn entry(channel: &mut Channel) -> Result<Entry> {
    match reply(channel.recv().await)? {
        Reply::Entry(entry) => Ok(entry),
        _ => Err(Error::GuestMisbehaved),
    }
}
