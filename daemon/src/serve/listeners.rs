//! The daemon's listening sockets, which root binds.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use anyhow::Context;

use crate::config::Config;

/// The kernel may lower it.
const BACKLOG: i32 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Api,
    /// The API in the clear on loopback, beside the one with TLS.
    LocalApi,
    Previews,
    Metrics,
    /// For the other nodes of a cluster.
    Link,
}

pub struct Listener {
    pub role: Role,
    pub address: SocketAddr,
    pub socket: TcpListener,
}

#[derive(Default)]
pub struct Listeners {
    pub all: Vec<Listener>,
    /// Where this host's own clients find the API.
    pub url: String,
    /// With `*` for a preview's token.
    pub preview_url: String,
}

impl Listeners {
    pub fn bind(config: &Config) -> anyhow::Result<Self> {
        // A neighbouring port keeps its number across restarts, if it is free.
        let beside = |role, given: Option<SocketAddr>, ip: IpAddr, step: i16| {
            let on_port = |port| bind(role, SocketAddr::new(ip, port));
            match (given, config.listen.port()) {
                (Some(address), _) => bind(role, address),
                (None, 0) => on_port(0),
                (None, port) => on_port(port.wrapping_add_signed(step)).or_else(|_| on_port(0)),
            }
        };
        let api = bind(Role::Api, config.listen)?;
        let metrics = config.metrics_listen.map(|at| bind(Role::Metrics, at)).transpose()?;
        let link = config.cluster.as_ref().map(|it| bind(Role::Link, it.listen)).transpose()?;
        let previews = beside(Role::Previews, config.preview_listen, config.listen.ip(), 1)?;
        let local = |at| beside(Role::LocalApi, at, Ipv4Addr::LOCALHOST.into(), -1);
        let local = config.tls.as_ref().map(|tls| local(tls.local_listen)).transpose()?;

        let mut address = local.as_ref().unwrap_or(&api).address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        let on_localhost = format!("{scheme}://*.localhost:{}", previews.address.port());
        let pattern = config.preview_url.as_ref().unwrap_or(&on_localhost);
        Ok(Self {
            url: format!("http://{address}"),
            preview_url: format!("{}/", pattern.trim().trim_end_matches('/')),
            all: [api, previews].into_iter().chain(metrics).chain(local).chain(link).collect(),
        })
    }

    /// 0 on a single host.
    pub fn link_port(&self) -> u16 {
        self.all.iter().find(|it| it.role == Role::Link).map_or(0, |link| link.address.port())
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.all.iter().map(|listener| listener.address).collect()
    }
}

fn bind(role: Role, address: SocketAddr) -> anyhow::Result<Listener> {
    let key = match role {
        Role::Api => "listen",
        Role::LocalApi => "tls.local_listen",
        Role::Previews => "preview_listen",
        Role::Metrics => "metrics_listen",
        Role::Link => "cluster.listen",
    };
    let socket = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} (`{key}`)"))?;
    socket.set_nonblocking(true)?;
    socket2::SockRef::from(&socket).listen(BACKLOG)?;
    Ok(Listener { role, address: socket.local_addr()?, socket })
}
