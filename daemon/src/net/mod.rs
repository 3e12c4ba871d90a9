//! A machine's network namespace: one TAP, and no way out but the daemon's listeners.
//!
//! These functions move the calling thread into the namespace for good, so the helper calls them
//! only on a thread that ends with its request.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use blastwall_protocol::guest::addresses::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, PREFIX_LEN};
use futures::TryStreamExt;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::packet_route::rule::RuleAction;
use rtnetlink::{LinkUnspec, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};

use crate::{host, sys};

pub const TAP: &str = "tap0";
const PROXY_PORT: u16 = 3129;
const LOOPBACK_INDEX: u32 = 1;
const CATCH_ALL_TABLE: u32 = 100;

/// Makes and enters a namespace whose TAP only `owner` can open.
pub fn create(owner: u32) -> anyhow::Result<OwnedFd> {
    sys::unshare(sys::Namespace::Network).context("cannot make a network namespace")?;
    // These paths now lead to the new namespace's settings. A kernel may have no IPv6 at all.
    std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").ok();
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "0")?;
    std::fs::write("/proc/sys/net/ipv4/icmp_ratelimit", "0")?;
    let tap = sys::open_tap(TAP).context("cannot make a TAP device")?;
    sys::persist_tap(tap.as_fd(), owner)?;
    drop(tap);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(configure()).context("cannot configure the TAP device")?;
    load_rules()?;
    Ok(File::open("/proc/thread-self/ns/net")?.into())
}

/// Enters the namespace behind a namespace descriptor or a pidfd.
pub fn enter(namespace: impl AsFd) -> std::io::Result<()> {
    let network = rustix::thread::ThreadNameSpaceType::NETWORK;
    Ok(rustix::thread::move_into_thread_name_spaces(namespace.as_fd(), network)?)
}

/// The DNS socket and the proxy's listener, in the thread's namespace.
pub fn listen() -> anyhow::Result<[OwnedFd; 2]> {
    let dns = std::net::UdpSocket::bind((GATEWAY, 53)).context("cannot bind the DNS socket")?;
    let proxy = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    proxy.set_reuse_address(true)?;
    proxy.set_ip_transparent_v4(true)?;
    proxy.bind(&SocketAddr::from((GATEWAY, PROXY_PORT)).into()).context("cannot bind the proxy")?;
    proxy.listen(512)?;
    Ok([dns.into(), proxy.into()])
}

async fn configure() -> anyhow::Result<()> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let tap = handle.link().get().match_name(TAP.into()).execute().try_next().await?;
    let tap = tap.context("the TAP has vanished")?.header.index;
    let link = LinkUnspec::new_with_index;
    handle.link().set(link(LOOPBACK_INDEX).up().build()).execute().await?;
    handle.link().set(link(tap).address(GATEWAY_MAC.into()).up().build()).execute().await?;
    handle.address().add(tap, GATEWAY.into(), PREFIX_LEN).execute().await?;
    handle.neighbours().add(tap, GUEST.into()).link_local_address(&GUEST_MAC).execute().await?;

    // Whatever address the guest dials counts as local, so `tproxy` can hand it to the listener.
    let catch_all = RouteMessageBuilder::<Ipv4Addr>::new()
        .kind(RouteType::Local)
        .scope(RouteScope::Host)
        .output_interface(LOOPBACK_INDEX)
        .table_id(CATCH_ALL_TABLE);
    handle.route().add(catch_all.build()).execute().await?;
    let rule = handle.rule().add().v4().input_interface(TAP.into()).table_id(CATCH_ALL_TABLE);
    Ok(rule.action(RuleAction::ToTable).execute().await?)
}

/// TCP goes to the proxy and DNS to the firewall. All else is rejected, so clients fall back at
/// once. While no daemon listens, TCP is dropped: a guest's retransmission reaches the next one.
fn load_rules() -> anyhow::Result<()> {
    let rules = format!(
        "table ip blastwall {{
            chain steer {{
                type filter hook prerouting priority mangle; policy drop;
                meta l4proto tcp tproxy to {GATEWAY}:{PROXY_PORT} accept
                meta l4proto tcp drop
                ip daddr {GATEWAY} udp dport 53 accept
                reject
            }}
        }}\n"
    );
    let mut nft = Command::new(host::find_program("nft").context("nft is not installed")?)
        .args(["-f", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run nft")?;
    let written = nft.stdin.take().map(|mut stdin| stdin.write_all(rules.as_bytes()));
    let output = nft.wait_with_output()?;
    ensure!(
        output.status.success(),
        "nft refused the rules; the kernel needs nft_tproxy and nft_reject: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(written.unwrap_or(Ok(()))?)
}
