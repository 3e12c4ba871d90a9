//! Changes under a directory, from inotify.
//!
//! A new directory is watched first and read second, so nothing made in it is missed, though it
//! may be reported twice. An upload appears as `Created`, `Attributes` and `Modified`, without its
//! temporary.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use blastwall_protocol::guest::{Change, ChangeKind, Control, GuestPath, Reply};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;

use super::peer::Peer;
use super::temporary::is_temporary;
use super::{present, rules, tree};
use crate::confine::Use;

const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Modified),
    (ReadFlags::DELETE, ChangeKind::Removed),
    (ReadFlags::MOVED_FROM, ChangeKind::MovedFrom),
    (ReadFlags::MOVED_TO, ChangeKind::MovedTo),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];
/// More than the kernel keeps, so that catching up ends even in a directory that never rests.
const QUEUED_EVENTS: usize = 20_000;
const ROOT_GONE: ReadFlags =
    ReadFlags::DELETE_SELF.union(ReadFlags::MOVE_SELF).union(ReadFlags::IGNORED);

pub fn watch(peer: &mut Peer, root: &Path, recursive: bool) -> io::Result<Reply> {
    rules::allow(root, Use::Read)?;
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let inotify = {
        let _runtime = peer.runtime().enter();
        // Not a pipe, but only its readiness is used, and `AsyncFd` would need `unsafe`.
        pipe::Receiver::from_owned_fd_unchecked(inotify)?
    };
    let mut watcher = Watcher {
        inotify: inotify.as_fd(),
        root,
        recursive,
        directories: HashMap::new(),
        upload_cookie: None,
    };
    watcher.add(Path::new(""))?;
    watcher.add_below(Path::new(""), None)?;
    peer.send(&Reply::Done)?;

    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    loop {
        match peer.wait_for(inotify.readable()) {
            Ok(ready) => match ready
                .and_then(|()| inotify.try_io(|| watcher.handle(peer, &events.next()?)))
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            },
            Err(Control::CatchUp) => {
                for _ in 0..QUEUED_EVENTS {
                    match events.next() {
                        Err(Errno::AGAIN) => break,
                        event => watcher.handle(peer, &event?)?,
                    }
                }
                peer.send(&Reply::Done)?;
            }
            Err(_) => return Ok(Reply::End),
        }
    }
}

struct Watcher<'a> {
    inotify: BorrowedFd<'a>,
    root: &'a Path,
    recursive: bool,
    /// Relative to `root`, by watch descriptor.
    directories: HashMap<i32, PathBuf>,
    /// Ties the rename of a temporary to the event for its real name.
    upload_cookie: Option<u32>,
}

impl Watcher<'_> {
    fn handle(&mut self, peer: &mut Peer, event: &inotify::Event<'_>) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.add_below(Path::new(""), None)?;
            return report(peer, ChangeKind::Overflow, Path::new(""));
        }
        let Some(directory) = self.directories.get(&event.wd()) else { return Ok(()) };
        let Some(name) = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())) else {
            if directory.as_os_str().is_empty() && flags.intersects(ROOT_GONE) {
                return Err(io::Error::new(io::ErrorKind::NotFound, "it was removed or moved"));
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            return Ok(());
        };
        let Some(&(_, kind)) = KINDS.iter().find(|(flag, _)| flags.contains(*flag)) else {
            return Ok(());
        };
        if is_temporary(name) {
            if kind == ChangeKind::MovedFrom {
                self.upload_cookie = Some(event.cookie());
            }
            return Ok(());
        }
        let path = directory.join(name);
        if rules::allow(&self.root.join(&path), Use::Inspect).is_err() {
            return Ok(());
        }
        if kind == ChangeKind::MovedTo && self.upload_cookie == Some(event.cookie()) {
            for kind in [ChangeKind::Created, ChangeKind::Attributes, ChangeKind::Modified] {
                report(peer, kind, &path)?;
            }
        } else {
            report(peer, kind, &path)?;
        }
        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            match kind {
                ChangeKind::Created | ChangeKind::MovedTo if self.add(&path)? => {
                    self.add_below(&path, Some(peer))?;
                }
                ChangeKind::MovedFrom => self.forget(&path),
                _ => {}
            }
        }
        Ok(())
    }

    /// False for a subdirectory that is gone already, or closed to the user.
    fn add(&mut self, directory: &Path) -> io::Result<bool> {
        let is_root = directory.as_os_str().is_empty();
        let mut flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        flags |= if is_root {
            WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF
        } else {
            WatchFlags::DONT_FOLLOW
        };
        match inotify::add_watch(self.inotify, self.root.join(directory), flags) {
            Ok(descriptor) => {
                self.directories.insert(descriptor, directory.to_owned());
                Ok(true)
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if !is_root => Ok(false),
            Err(Errno::NOSPC) => Err(io::Error::other(
                "too many directories: watch fewer, or raise fs.inotify.max_user_watches",
            )),
            Err(error) => Err(error.into()),
        }
    }

    /// With a `peer`, reports all that it finds as created.
    fn add_below(&mut self, directory: &Path, mut peer: Option<&mut Peer>) -> io::Result<()> {
        if !self.recursive {
            return Ok(());
        }
        let walked = tree::walk(&self.root.join(directory), |name, metadata| {
            let path = directory.join(name);
            let watched = metadata.is_dir() && self.add(&path)?;
            if let Some(peer) = &mut peer {
                report(peer, ChangeKind::Created, &path)?;
            }
            Ok(watched)
        });
        present(walked).map(drop)
    }

    fn forget(&mut self, directory: &Path) {
        for (descriptor, _) in self.directories.extract_if(|_, path| path.starts_with(directory)) {
            let _ = inotify::remove_watch(self.inotify, descriptor);
        }
    }
}

fn report(peer: &mut Peer, kind: ChangeKind, path: &Path) -> io::Result<()> {
    peer.send(&Reply::Change(Change { kind, path: GuestPath::new(path) }))
}
