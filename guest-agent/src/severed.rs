//! Aborts the TCP connections that a restore has severed.
//!
//! Their other end was the proxy of a machine that is gone, and nothing tells the guest so: a
//! process that only reads would wait for ever. Connections within the guest are left alone.
//!
//! The kernel's own way, `SOCK_DESTROY`, is in modules that an image need not be able to load. So
//! the agent takes a copy of each socket from its process and disconnects that.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use blastwall_protocol::guest::addresses::GUEST;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// `ESTABLISHED`, `FIN_WAIT1` and `FIN_WAIT2`. In every other state a socket has had its last
/// byte, or will hear from the new proxy unprompted.
const AWAITING_DATA: [&str; 3] = ["01", "04", "05"];

pub fn abort_connections() -> io::Result<()> {
    // Every create comes this way, and its guest has no TCP socket of either family.
    if fs::read_to_string("/proc/net/sockstat")?.contains(" alloc 0 ") {
        return Ok(());
    }
    let tables = fs::read_to_string("/proc/net/tcp")?
        + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let outbound = tables.lines().filter_map(connection).filter(|&(peer, _)| is_outside(peer));
    let mut inodes: HashSet<u64> = outbound.map(|(_, inode)| inode).collect();
    for entry in fs::read_dir("/proc")? {
        if inodes.is_empty() {
            break;
        }
        let pid = entry?.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(pid) = pid {
            // It may exit meanwhile.
            let _ = disconnect_in(pid, &mut inodes);
        }
    }
    Ok(())
}

/// The peer and the inode in a line of the kernel's table, if a process may be waiting on it.
fn connection(line: &str) -> Option<(Ipv4Addr, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, _, peer, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let inode = inode.parse().ok().filter(|&inode| inode != 0 && AWAITING_DATA.contains(&state))?;
    // An address is printed as 32-bit words, each in the CPU's byte order.
    let (digits, _port) = peer.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(digits.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..digits.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let peer = match <[u8; 4]>::try_from(bytes) {
        Ok(octets) => octets.into(),
        // Only IPv4 leaves the guest.
        Err(bytes) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_ipv4_mapped()?,
    };
    Some((peer, inode))
}

/// Asks the routing table, since a container's address is inside too. No packet is sent.
fn is_outside(peer: Ipv4Addr) -> bool {
    let source = || -> io::Result<IpAddr> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect((peer, 9))?;
        Ok(socket.local_addr()?.ip())
    };
    !peer.is_loopback() && peer != GUEST && source().is_ok_and(|source| source == GUEST)
}

/// Disconnects those of `inodes` that this process holds, and takes them out of the set.
fn disconnect_in(pid: Pid, inodes: &mut HashSet<u64>) -> io::Result<()> {
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    for entry in fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid()))? {
        let entry = entry?;
        let wanted = || {
            let target = fs::read_link(entry.path()).ok()?;
            let inode = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
            let inode = inode.parse().ok().filter(|inode| inodes.contains(inode))?;
            let number = entry.file_name().to_str()?.parse().ok()?;
            let socket = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()?;
            // The number may have been given to another file since its link was read.
            (rustix::fs::fstat(&socket).ok()?.st_ino == inode).then_some((socket, inode))
        };
        if let Some((socket, inode)) = wanted()
            && rustix::net::connect_unspec(socket).is_ok()
        {
            inodes.remove(&inode);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_held_ipv4_connections_that_await_data_are_picked() {
        let found = Some((Ipv4Addr::new(192, 0, 2, 7), 4321));
        for (peer, state, inode, expected) in [
            ("070200C0", "01", 4321, found),
            ("070200C0", "05", 4321, found),
            ("0000000000000000FFFF0000070200C0", "01", 4321, found),
            ("00000000000000000000000001000000", "01", 4321, None),
            ("070200C0", "08", 4321, None),
            ("070200C0", "05", 0, None),
            ("00000000", "0A", 4321, None),
        ] {
            let line = format!("0: 0100007F:9C40 {peer}:01BB {state} 0:0 00:0 0 1000 0 {inode} 1");
            assert_eq!(connection(&line), expected, "{line}");
        }
    }
}
