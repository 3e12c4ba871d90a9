//! Configures a network interface through the kernel's IPv4 ioctls.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::check;

pub struct Interface {
    socket: OwnedFd,
    name: [libc::c_char; libc::IFNAMSIZ],
}

impl Interface {
    pub fn named(name: &str) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, name: padded(name.as_bytes()) })
    }

    pub fn set_address(&self, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let mask = Ipv4Addr::from_bits(u32::MAX << (32 - prefix_len));
        self.set(libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr: inet(address) })?;
        self.set(libc::SIOCSIFNETMASK, libc::__c_anonymous_ifr_ifru { ifru_netmask: inet(mask) })
    }

    pub fn bring_up(&self) -> io::Result<()> {
        let ifru_flags = (libc::IFF_UP | libc::IFF_MULTICAST) as libc::c_short;
        self.set(libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: an `rtentry` is integers and a nullable pointer, so all zeroes is a valid one.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = inet(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: the request reads one `rtentry`.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &route) }).map(drop)
    }

    pub fn add_permanent_neighbour(&self, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let entry = libc::arpreq {
            arp_pa: inet(address),
            arp_ha: libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&mac) },
            arp_flags: libc::ATF_PERM | libc::ATF_COM,
            arp_netmask: inet(Ipv4Addr::UNSPECIFIED),
            arp_dev: self.name,
        };
        // SAFETY: the request reads one `arpreq`.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCSARP, &entry) }).map(drop)
    }

    fn set(&self, request: libc::Ioctl, value: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
        let mut argument = libc::ifreq { ifr_name: self.name, ifr_ifru: value };
        // SAFETY: each request passed here takes one `ifreq` and follows no pointer in it.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), request, &mut argument) }).map(drop)
    }
}

fn inet(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    let port_and_address = [0, 0, a, b, c, d];
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: padded(&port_and_address) }
}

fn padded<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as libc::c_char))
}
