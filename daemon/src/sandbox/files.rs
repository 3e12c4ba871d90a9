//! Files in a guest. Contents are streamed, never held.

use std::pin::pin;
use std::sync::Arc;

use blastwall_protocol::guest::{
    Channel, Client, Control, Entry, EntryKind, FileOp, Frame, GuestPath, MAX_ATTRIBUTE_BYTES,
    Reply, Request,
};
use blastwall_protocol::rest::{self, Page};
use bytes::Bytes;
use futures::{Stream, StreamExt};

use super::{Caller, Error, Hold, Result, Scope, Service, check, view, violation};
use crate::journal::Journal;
use crate::limits;

const REQUEST: &str = "a file request";

/// A path in a sandbox, and whose rights apply to it.
pub struct FileTarget<'a> {
    pub caller: &'a Caller,
    pub sandbox: &'a str,
    pub path: GuestPath,
    pub user: Option<String>,
    /// Owners and modes do not stand in the way, as for root, whom any caller may name.
    pub unhindered: bool,
}

impl<'a> FileTarget<'a> {
    pub fn new(
        caller: &'a Caller,
        sandbox: &'a str,
        path: GuestPath,
        user: Option<String>,
    ) -> Self {
        Self { caller, sandbox, path, user, unhindered: false }
    }
}

/// The channel of one request, on which a wrong answer is a violation.
pub(super) struct Exchange {
    pub channel: Channel,
    pub agent: Option<Client>,
    journal: Arc<Journal>,
}

pub struct Download {
    exchange: Exchange,
    pub is_directory: bool,
    _hold: Hold,
}

impl Service {
    pub(super) async fn open_file(
        &self,
        target: FileTarget<'_>,
        op: FileOp,
    ) -> Result<(Exchange, Hold)> {
        let FileTarget { caller, sandbox, path, user, unhindered } = target;
        caller.need(Scope::Use)?;
        check::not_empty("path", &path.0, limits::PATH_BYTES)?;
        user.as_ref()
            .map_or(Ok(()), |user| check::not_empty("user", user.as_bytes(), limits::USER_BYTES))?;
        let sandbox = self.live(caller, sandbox).await?;
        let (agent, hold) = sandbox.reach().await?;
        let template = sandbox.template()?;
        let rules = sandbox.path_rules(&template);
        let (user, cwd) = (user.unwrap_or(template.user), template.cwd.map(GuestPath::new));
        let channel = agent.open(&Request::File { user, cwd, path, op, rules, unhindered }).await;
        let channel = channel.map_err(Error::on_channel)?;
        Ok((Exchange { channel, agent: Some(agent), journal: sandbox.journal.clone() }, hold))
    }

    /// For `Stat` and `MakeDir`.
    pub async fn file_entry(&self, target: FileTarget<'_>, op: FileOp) -> Result<rest::FileInfo> {
        let (mut exchange, _hold) = self.open_file(target, op).await?;
        Ok(view::file(exchange.entry().await?))
    }

    pub async fn move_file(&self, target: FileTarget<'_>, to: GuestPath) -> Result<rest::FileInfo> {
        check::not_empty("from", &target.path.0, limits::PATH_BYTES)?;
        check::not_empty("to", &to.0, limits::PATH_BYTES)?;
        self.file_entry(target, FileOp::Move { to }).await
    }

    pub async fn remove_file(&self, target: FileTarget<'_>, recursive: bool) -> Result<()> {
        let (mut exchange, _hold) = self.open_file(target, FileOp::Remove { recursive }).await?;
        exchange.reply().await.map(drop)
    }

    /// The cursor is the last name of the page before, in hex.
    pub async fn list_files(
        &self,
        target: FileTarget<'_>,
        limit: u32,
        cursor: Option<String>,
    ) -> Result<Page<rest::FileInfo>> {
        let after = cursor
            .map(hex::decode)
            .transpose()
            .map_err(|_| Error::Invalid("`cursor` is not one of this list's".into()))?;
        let op = FileOp::List { after: after.map(GuestPath), limit: limit + 1 };
        let (mut exchange, _hold) = self.open_file(target, op).await?;
        let (mut items, mut last) = (Vec::new(), None);
        loop {
            match exchange.reply().await? {
                Reply::End => return Ok(Page { items, next_cursor: None }),
                Reply::Entry(_) if items.len() == limit as usize => {
                    return Ok(Page { items, next_cursor: last });
                }
                Reply::Entry(entry) => {
                    last = entry
                        .path
                        .as_path()
                        .file_name()
                        .map(|name| hex::encode(name.as_encoded_bytes()));
                    items.push(view::file(exchange.plausible(entry)?));
                }
                _ => return Err(exchange.misspoke()),
            }
        }
    }

    /// For `Read`, `Pack` and `Collect`.
    pub async fn download(&self, target: FileTarget<'_>, op: FileOp) -> Result<Download> {
        let (mut exchange, _hold) = self.open_file(target, op).await?;
        let is_directory = exchange.entry().await?.kind == EntryKind::Directory;
        Ok(Download { exchange, is_directory, _hold })
    }

    /// For `Write`, `Unpack` and `Place`.
    pub async fn upload<E>(
        &self,
        target: FileTarget<'_>,
        op: FileOp,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<()> {
        let (Exchange { channel, journal, .. }, _hold) = self.open_file(target, op).await?;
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
        done(answer).inspect_err(violation::check(&journal, REQUEST))
    }
}

impl Download {
    /// For a request that is answered with data at once.
    pub(super) fn on(channel: Channel, journal: Arc<Journal>, _hold: Hold) -> Self {
        Self { exchange: Exchange { channel, agent: None, journal }, is_directory: false, _hold }
    }

    /// Ends with an error, not quietly, if the contents are cut short.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes>> {
        futures::stream::try_unfold(self, |mut this| async move {
            match this.exchange.channel.recv().await {
                Ok(Frame::Data(data)) => Ok(Some((data, this))),
                other => match this.exchange.checked(other)? {
                    Reply::End => Ok(None),
                    _ => Err(this.exchange.misspoke()),
                },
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

pub(super) fn done(frame: std::io::Result<Frame<Reply>>) -> Result<()> {
    (reply(frame)? == Reply::Done).then_some(()).ok_or(Error::GuestMisbehaved)
}

impl Exchange {
    pub async fn reply(&mut self) -> Result<Reply> {
        let frame = self.channel.recv().await;
        self.checked(frame)
    }

    fn checked(&self, frame: std::io::Result<Frame<Reply>>) -> Result<Reply> {
        reply(frame).inspect_err(violation::check(&self.journal, REQUEST))
    }

    pub fn misspoke(&self) -> Error {
        violation::misspoke(&self.journal, REQUEST);
        Error::GuestMisbehaved
    }

    /// Bounds what a guest can make the daemon hold for one entry.
    fn plausible(&self, entry: Entry) -> Result<Entry> {
        let target = entry.link_target.as_ref().map_or(0, |target| target.0.len());
        let resolved = entry.resolved.as_ref().map_or(0, |resolved| resolved.path.0.len());
        let names = entry.path.0.len() + target + resolved + entry.owner.len() + entry.group.len();
        let attributes = entry.attributes.iter().map(|(name, value)| name.len() + value.len());
        (names <= 4 * limits::PATH_BYTES && attributes.sum::<usize>() <= MAX_ATTRIBUTE_BYTES)
            .then_some(entry)
            .ok_or_else(|| self.misspoke())
    }

    async fn entry(&mut self) -> Result<Entry> {
        match self.reply().await? {
            Reply::Entry(entry) => self.plausible(entry),
            _ => Err(self.misspoke()),
        }
    }
}
