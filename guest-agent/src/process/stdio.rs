//! The pipes or the terminal between a process and the agent.
//!
//! They belong to the process's user, or it could not open them again as `/dev/stdout`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use blastwall_protocol::guest::{Spawn, TerminalSize};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sys;

/// The agent's end of a pipe or terminal.
pub type Endpoint = Arc<AsyncFd<OwnedFd>>;

pub struct Stdio {
    pub child: ChildEnds,
    pub input: Option<Endpoint>,
    pub output: [Option<Endpoint>; 2],
    pub terminal: Option<Endpoint>,
}

pub enum ChildEnds {
    Pipes([OwnedFd; 3]),
    Terminal(OwnedFd),
}

impl ChildEnds {
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        match self {
            Self::Pipes(ends) => ends.each_ref().map(AsFd::as_fd),
            Self::Terminal(end) => [end.as_fd(); 3],
        }
    }

    pub fn into_outputs(self) -> Vec<OwnedFd> {
        match self {
            Self::Pipes([_, stdout, stderr]) => vec![stdout, stderr],
            Self::Terminal(end) => vec![end],
        }
    }
}

impl Stdio {
    /// `null` takes the place of the agent's own `/dev/null`.
    pub fn open(spawn: &Spawn, uid: u32, null: Option<&OwnedFd>) -> io::Result<Self> {
        match spawn.terminal {
            Some(size) => Self::terminal(size, uid),
            None => Self::pipes(spawn.open_stdin, uid, null),
        }
    }

    fn pipes(open_stdin: bool, uid: u32, null: Option<&OwnedFd>) -> io::Result<Self> {
        let (stdin, input) = if open_stdin {
            let (reader, writer) = pipe(uid)?;
            (reader, Some(endpoint(writer, Interest::WRITABLE)?))
        } else if let Some(null) = null {
            (null.try_clone()?, None)
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let ((from_stdout, stdout), (from_stderr, stderr)) = (pipe(uid)?, pipe(uid)?);
        let source = |reader| endpoint(reader, Interest::READABLE).map(Some);
        let output = [source(from_stdout)?, source(from_stderr)?];
        Ok(Self { child: ChildEnds::Pipes([stdin, stdout, stderr]), input, output, terminal: None })
    }

    fn terminal(size: TerminalSize, uid: u32) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        give(&slave, uid)?;
        let mut modes = tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let master = endpoint(master, Interest::READABLE | Interest::WRITABLE)?;
        resize(&master, size)?;
        Ok(Self {
            child: ChildEnds::Terminal(slave),
            input: Some(master.clone()),
            output: [Some(master.clone()), None],
            terminal: Some(master),
        })
    }
}

pub fn resize(terminal: &Endpoint, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

fn pipe(uid: u32) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    give(&reader, uid)?;
    Ok((reader, writer))
}

fn give(fd: &OwnedFd, uid: u32) -> io::Result<()> {
    if uid == 0 { Ok(()) } else { std::os::unix::fs::fchown(fd, Some(uid), None) }
}

fn endpoint(fd: OwnedFd, interest: Interest) -> io::Result<Endpoint> {
    fcntl_setfl(&fd, OFlags::NONBLOCK)?;
    sys::register(fd, interest).map(Arc::new)
}
