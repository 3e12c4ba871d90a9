//! The only process that keeps root. It makes namespaces, cgroups and jails, starts VMMs, and
//! passes descriptors back.
//!
//! It trusts the API process with that process's own machines and files, and with nothing else:
//! requests name machines by id and files by plain names, never by path.

mod account;
mod cgroup;
mod client;
mod jail;
mod launch;
mod message;
mod process;
mod server;

pub use account::Fate;
pub use client::Helper;
pub use message::{Name, Request, Share, Source};
pub use server::run;

use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// A connected pair that keeps message boundaries and carries descriptors.
pub fn socket_pair() -> std::io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}
