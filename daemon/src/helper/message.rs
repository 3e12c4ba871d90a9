//! What the API process may ask of the helper, and how it travels.
//!
//! Each request carries a socket of its own for the answer, so answers need no matching.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::account::Account;
use crate::config::{Shape, VmmKind};
use crate::host::images::OnDemand;
use crate::id::Id;

const MAX_DESCRIPTORS: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Makes the machine's user, jail, cgroup and namespace. → DNS socket, proxy listener
    Prepare { machine: Id, kind: VmmKind },
    /// Links files into the jail, and sets the cgroup's limits.
    Equip { machine: Id, files: Vec<Share>, limits: Option<Shape> },
    /// Lowers the cgroup's limit on CPU time.
    Throttle { machine: Id, cpu_percent: u64 },
    /// Starts the VMM, with the descriptor sent along as its output. Only QEMU takes `args`. → pidfd
    Launch { machine: Id, build: Name, args: Vec<String> },
    /// Connects to a socket in the jail, once the VMM listens on it. → the connection
    Connect { machine: Id, socket: Name },
    /// → the VMM's `maps`, `pagemap` and `mem` from `/proc`, read-only
    Memory { machine: Id },
    /// Answered with what the VMM has used, and how it has ended.
    Account { machine: Id },
    /// Takes over an earlier daemon's machine. → pidfd, DNS socket and proxy listener, or no
    /// descriptors if its VMM is gone
    Adopt { machine: Id },
    /// Kills the VMM and removes all that `Prepare` made. Safe to repeat.
    Destroy { machine: Id },
    /// Destroys every machine that was not adopted, and deletes every VMM build but these.
    Sweep { builds: Vec<Name> },
    /// Stops all VMMs with a signal, or lets them run again.
    Fence { fenced: bool },
    /// Builds a built-in template's root unless it is cached, and tries to link it among the blobs.
    /// Answered with its blob. → the file
    Image(OnDemand),
}

impl Request {
    /// The machine whose earlier requests this one waits for. A connection changes nothing.
    pub fn queue(&self) -> Option<Id> {
        match self {
            Self::Prepare { machine, .. }
            | Self::Equip { machine, .. }
            | Self::Throttle { machine, .. }
            | Self::Launch { machine, .. }
            | Self::Memory { machine }
            | Self::Account { machine }
            | Self::Adopt { machine }
            | Self::Destroy { machine } => Some(*machine),
            Self::Fence { .. } | Self::Connect { .. } | Self::Sweep { .. } | Self::Image(_) => None,
        }
    }
}

/// The error is for people.
pub type Answer<T = Account> = Result<Option<T>, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Share {
    pub name: Name,
    pub source: Source,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Source {
    /// Shared with other machines, so its owner and mode are left alone.
    Blob(Name),
    /// The file of the same name in the machine's directory, which the VMM may write.
    Own,
}

/// One component of a path, and not a way up or out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn new(name: &str) -> io::Result<Self> {
        name.to_owned().try_into()
    }
}

impl TryFrom<String> for Name {
    type Error = io::Error;

    fn try_from(name: String) -> io::Result<Self> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        if plain && !name.is_empty() && !name.starts_with('.') {
            return Ok(Self(name));
        }
        Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} is not a plain name")))
    }
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors"));
    }
    let bytes = serde_json::to_vec(message)?;
    let parts = [IoSlice::new(&bytes)];
    rustix::io::retry_on_intr(|| sendmsg(&socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// A closed socket is `UnexpectedEof`.
pub fn receive<M: DeserializeOwned>(socket: impl AsFd) -> io::Result<(M, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = vec![0; 16 * 1024];
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    let message = serde_json::from_slice(&bytes[..received.bytes]);
    Ok((message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?, fds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_cannot_name_a_path() {
        for name in ["", ".", "..", "../admin.key", "/etc/shadow", "a/b", "a\0b"] {
            let json = serde_json::json!({"Connect": {"machine": Id::generate(), "socket": name}});
            assert!(serde_json::from_value::<Request>(json).is_err(), "{name:?}");
        }
        assert_eq!(Name::new("api.sock").unwrap().as_str(), "api.sock");
    }
}
