//! File requests.
//!
//! Each runs on a new thread that takes the user's credentials and ends with the request. So the
//! kernel decides what the user may do, credentials never reach another request, and a stuck disk
//! blocks nothing else. Nothing here recurses: a deep tree must not overflow PID 1's stack.

mod attributes;
mod changes;
mod collect;
mod content;
mod entries;
mod pack;
mod peer;
mod place;
mod rules;
mod temporary;
#[cfg(test)]
pub(crate) mod tests;
mod tree;
mod unpack;
mod watch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blastwall_protocol::guest::{Channel, Failure, FailureKind, FileOp, GuestPath, Reply};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{
    CapabilitySet, capabilities, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

pub use changes::Changes;

use self::peer::Peer;
use crate::account::Account;
use crate::confine::{Rules, Use};
use crate::failure;

/// A thread that is stuck in the kernel outlives its channel, so channels do not bound them.
static THREADS: Semaphore = Semaphore::const_new(1024);

pub struct Rights {
    pub user: String,
    /// What is made belongs to `user`, but no owner or mode stands in the way.
    pub unhindered: bool,
    pub rules: Option<Rules>,
}

/// Starts `op` on its own thread, which answers on `channel`.
pub async fn serve(
    channel: Channel,
    Rights { user, unhindered, rules }: Rights,
    cwd: Option<GuestPath>,
    path: GuestPath,
    op: FileOp,
) {
    let work = move |peer: &mut Peer| {
        let account = Account::lookup(&user)?;
        let work = || {
            let refused = |error| failure::from_io(format_args!("act as {}", account.name), &error);
            assume(&account, unhindered).map_err(refused)?;
            perform(peer, &account, cwd, &path, op)
        };
        match &rules {
            Some(rules) => rules::confined(rules, work),
            None => work(),
        }
    };
    answer_on_thread(channel, work).await;
}

pub async fn export(channel: Channel, changes: Arc<Changes>) {
    let work = move |peer: &mut Peer| {
        changes.export(peer).map_err(|error| failure::from_io("export the changes", &error))
    };
    answer_on_thread(channel, work).await;
}

async fn answer_on_thread(
    mut channel: Channel,
    work: impl FnOnce(&mut Peer) -> Result<Reply, Failure> + Send + 'static,
) {
    let (hand_over, handed) = oneshot::channel();
    let runtime = Handle::current();
    let started = THREADS.try_acquire().map_err(|_| io::Error::other("too many are under way"));
    let started = started.and_then(|slot| {
        std::thread::Builder::new().spawn(move || {
            let _slot = slot;
            let Ok(channel) = handed.blocking_recv() else { return };
            let mut peer = Peer::new(channel, runtime);
            let last = work(&mut peer);
            let _ = peer.send(&last.unwrap_or_else(Reply::Failed));
        })
    });
    match started {
        Ok(_) => drop(hand_over.send(channel)),
        Err(error) => {
            let failure = failure::from_io("start a thread for the file request", &error);
            let _ = channel.send(&Reply::Failed(failure)).await;
        }
    }
}

/// Returns the last reply.
fn perform(
    peer: &mut Peer,
    account: &Account,
    cwd: Option<GuestPath>,
    given: &GuestPath,
    op: FileOp,
) -> Result<Reply, Failure> {
    let home = &account.home;
    let base = cwd.map_or_else(|| home.clone(), |cwd| resolve(home, home, &cwd));
    let path = &resolve(home, &base, given);
    let (verb, outcome) = match op {
        FileOp::Remove { .. } | FileOp::Move { .. } if given.0.is_empty() => {
            return Err(failure::new(FailureKind::InvalidInput, "the path is empty"));
        }
        FileOp::Write { .. } if given.0.ends_with(b"/") => {
            ("write", Err(io::Error::new(io::ErrorKind::IsADirectory, "the path ends in a slash")))
        }
        FileOp::Read => ("read", content::read(peer, path)),
        FileOp::Write { mode, attributes } => {
            ("write", content::write(peer, path, mode, &attributes))
        }
        FileOp::Stat => ("inspect", entries::stat(path)),
        FileOp::List { after, limit } => ("list", entries::list(peer, path, after, limit)),
        FileOp::MakeDir { mode } => ("make the directory", tree::make_dir(path, mode)),
        FileOp::Move { to } => {
            let to = resolve(home, &base, &to);
            let doing = format!("move {} to {}", path.display(), to.display());
            return tree::rename(path, &to).map_err(|error| failure::from_io(doing, &error));
        }
        FileOp::Remove { recursive } => {
            let removed =
                rules::allow(path, Use::Unlink).and_then(|()| tree::remove(path, recursive));
            ("remove", removed.map(|()| Reply::Done))
        }
        FileOp::Watch { recursive } => ("watch", watch::watch(peer, path, recursive)),
        FileOp::Pack => ("pack", pack::pack(peer, path)),
        FileOp::Unpack => ("unpack into", unpack::unpack(peer, path)),
        FileOp::Collect => ("copy", collect::collect(peer, path)),
        FileOp::Place(placement) => {
            let owner = placement.owner.as_deref().map(Account::owner).transpose()?;
            let ends_in_slash = given.0.ends_with(b"/");
            ("copy to", place::place(peer, path, ends_in_slash, &placement, owner))
        }
    };
    outcome.map_err(|error| failure::from_io(format_args!("{verb} {}", path.display()), &error))
}

/// Changes this thread alone. The real and saved ids stay root's, so the user cannot signal it.
fn assume(account: &Account, unhindered: bool) -> io::Result<()> {
    let uid = Uid::from_raw(account.uid);
    if !uid.is_root() && uid == geteuid() {
        return Ok(());
    }
    let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
    set_thread_groups(&groups)?;
    set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
    set_thread_res_uid(None, uid, None)?;
    if unhindered {
        let mut held = capabilities(None)?;
        held.effective |= held.permitted & (CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER);
        set_capabilities(None, held)?;
    }
    Ok(())
}

/// `..` is left to the kernel, since it may follow a link.
fn resolve(home: &Path, base: &Path, path: &GuestPath) -> PathBuf {
    let joined = match path.as_path().strip_prefix("~") {
        Ok(rest) => home.join(rest),
        Err(_) => base.join(path.as_path()),
    };
    Path::new("/").join(joined).components().collect()
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

/// Says which entry of a tree an error is about.
fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// `None` for what is not there, or no longer.
fn present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
