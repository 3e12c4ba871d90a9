//! The protocol between the daemon and the agent in a guest.
//!
//! Guest root can impersonate the agent, so the host bounds and distrusts all that it reads.

mod channel;
mod client;
mod driver;
mod handshake;
mod link;
mod message;
mod path;
mod record;
mod server;
mod session;
#[cfg(test)]
mod tests;
mod wire;

pub use channel::{Channel, Frame, MAX_DATA, Receiver, Sender};
pub use client::Client;
pub use message::*;
pub use path::GuestPath;
pub use record::Medium;
pub use server::serve;

/// The protocol's version. A paused sandbox keeps its agent across upgrades, so a daemon speaks
/// every version that was ever released. Optional fields and new requests need no new version.
pub const VERSION: u32 = 1;

/// The vsock port on which the agent listens under Firecracker.
pub const VSOCK_PORT: u32 = 52;

/// The name of the virtio serial port that carries the link under QEMU.
pub const SERIAL_PORT_NAME: &str = "blastwall.agent";

/// Every guest has the same addresses, because each has a network namespace to itself.
pub mod addresses {
    use std::net::Ipv4Addr;

    /// The host's end of the TAP, and the guest's resolver.
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
    pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
    pub const PREFIX_LEN: u8 = 30;
    pub const GATEWAY_MAC: [u8; 6] = [0x06, 0, 198, 18, 0, 1];
    pub const GUEST_MAC: [u8; 6] = [0x06, 0, 198, 18, 0, 2];
}
