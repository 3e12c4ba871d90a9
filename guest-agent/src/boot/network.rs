//! The guest's fixed addresses. Nothing here changes on a restore.

use std::fs;

use anyhow::Context;
use blastwall_protocol::guest::addresses::{GATEWAY, GATEWAY_MAC, GUEST, PREFIX_LEN};

use super::wait_for;
use crate::sys::Interface;

pub fn configure() -> anyhow::Result<()> {
    Interface::named("lo")?.bring_up().context("bring up lo")?;
    wait_for("eth0", || fs::metadata("/sys/class/net/eth0").ok())?;
    // The host carries only IPv4, and IPv6's solicitations would wake an idle guest.
    fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1").context("turn off IPv6")?;
    // Container engines allow this, so images that serve port 80 without root rely on it.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").context("open low ports")?;
    let eth0 = Interface::named("eth0")?;
    eth0.set_address(GUEST, PREFIX_LEN).context("set the address")?;
    eth0.bring_up().context("bring up eth0")?;
    eth0.add_default_route(GATEWAY).context("add the default route")?;
    eth0.add_permanent_neighbour(GATEWAY, GATEWAY_MAC).context("add the gateway's ARP entry")
}
