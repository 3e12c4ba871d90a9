//! What kind of place an address is, after the IANA special-purpose registries. Pure functions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Public,
    /// Reachable where the operator has listed the host.
    Private,
    /// Link-local and cloud metadata: reachable only where the operator has listed that very network.
    Sensitive,
    /// Never dialled.
    Forbidden,
}

pub fn classify(address: IpAddr) -> Class {
    match (address, wrapped(address)) {
        (IpAddr::V4(address), _) | (_, Some(address)) => classify_v4(address),
        (IpAddr::V6(address), None) => classify_v6(address),
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address delivers to.
pub fn wrapped(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else { return None };
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))),
        _ => None,
    }
}

/// 198.18.0.0/15, which holds the guest's link and the synthetic addresses.
pub fn is_ours(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [198, 18 | 19, ..])
}

fn classify_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        _ if is_ours(address) => Class::Forbidden,
        [0 | 224..=239, ..] | [255, 255, 255, 255] => Class::Forbidden,
        // After link-local: the metadata services of Alibaba, Azure and Oracle.
        [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192] => {
            Class::Sensitive
        }
        [10 | 127 | 240..=255, ..]
        | [100, 64..=127, ..]
        | [172, 16..=31, ..]
        | [192, 168, ..]
        | [192, 0, 0 | 2, _]
        | [192, 88, 99, _]
        | [198, 51, 100, _]
        | [203, 0, 113, _] => Class::Private,
        _ => Class::Public,
    }
}

fn classify_v6(address: Ipv6Addr) -> Class {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Private,
        // Link-local, the metadata ranges of AWS and Google, and local NAT64, which can wrap any address.
        [0xfe80..=0xfebf, ..]
        | [0xfd00, 0xec2, ..]
        | [0xfd20, 0xce, ..]
        | [0x64, 0xff9b, 1, ..] => Class::Sensitive,
        // Teredo tunnels to an IPv4 address of the sender's choice.
        [0x2001, 0, ..] => Class::Forbidden,
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..]
        | [0x2001, 1..=0x1ff | 0xdb8, ..]
        | [0x3fff, 0..=0xfff, ..] => Class::Private,
        [0x2000..=0x3fff, ..] => Class::Public,
        _ => Class::Forbidden,
    }
}
