//! The only code here that sends packets from the host: resolving a name, and dialling addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_proto::op::Query;
use hickory_proto::rr::{self, RecordType};
use hickory_resolver::config::{
    LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts,
};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Hosts, TokioResolver, system_conf};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::name::Name;
use super::policy::rule::trim;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(15);
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long one address has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

pub struct Resolver {
    hosts: Hosts,
    dns: TokioResolver,
}

impl Resolver {
    pub fn new(configured: &[String]) -> anyhow::Result<Resolver> {
        let (servers, mut options, hosts) = if configured.is_empty() {
            let (servers, options) = host_servers();
            (servers, options, Hosts::from_system().unwrap_or_default())
        } else {
            let servers = configured.iter().map(|text| server(text)).collect::<Result<_, _>>()?;
            (servers, ResolverOpts::default(), Hosts::default())
        };
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        // Consulted in `resolve` instead, so that an entry for one family hides DNS for both.
        options.use_hosts_file = ResolveHosts::Never;
        let config = ResolverConfig::from_name_servers(servers);
        let dns = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
            .with_options(options)
            .build()
            .context("egress.resolvers: cannot set up the resolver")?;
        Ok(Resolver { hosts, dns })
    }

    /// The addresses of `name`: none if it does not exist, an error if nobody could say.
    pub async fn resolve(&self, name: &Name) -> io::Result<Vec<IpAddr>> {
        // Built from labels, the name is absolute: no search domain can make it another.
        let labels = name.as_str().split('.').map(str::as_bytes);
        let name = rr::Name::from_labels(labels).map_err(io::Error::other)?;
        let mut listed = Vec::new();
        for kind in [RecordType::A, RecordType::AAAA] {
            if let Some(entry) = self.hosts.lookup_static_host(&Query::query(name.clone(), kind)) {
                listed.extend(entry.answers().iter().filter_map(|record| record.data.ip_addr()));
            }
        }
        if !listed.is_empty() {
            return Ok(listed);
        }
        match timeout(RESOLVE_TIMEOUT, self.dns.lookup_ip(name)).await? {
            Ok(found) => Ok(found.iter().collect()),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

/// A host without DNS can still run sandboxes, so this is no reason to refuse to start.
fn host_servers() -> (Vec<NameServerConfig>, ResolverOpts) {
    match system_conf::read_system_conf() {
        Ok((config, options)) => (config.name_servers, options),
        Err(error) => {
            tracing::warn!(%error, "no resolver in /etc/resolv.conf; set egress.resolvers");
            (Vec::new(), ResolverOpts::default())
        }
    }
}

fn server(text: &str) -> anyhow::Result<NameServerConfig> {
    let text = trim(text);
    let with_port = text.parse::<SocketAddr>().ok().filter(|address| address.port() != 0);
    let address = with_port.or_else(|| Some(SocketAddr::new(text.parse().ok()?, 53)));
    let address = address.with_context(|| {
        format!("egress.resolvers: {text:?} is not an address such as \"192.0.2.1\" or \"192.0.2.1:5353\"")
    })?;
    let mut server = NameServerConfig::udp_and_tcp(address.ip());
    for connection in &mut server.connections {
        connection.port = address.port();
    }
    Ok(server)
}

/// Connects to whichever of the addresses answers first, preferring the earlier ones.
pub async fn dial(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let race = async {
        let mut waiting = addresses.iter();
        let mut attempts = FuturesUnordered::new();
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        loop {
            attempts.extend(waiting.next().copied().map(TcpStream::connect));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some(Ok(stream)) => return Ok(stream),
                    Some(Err(error)) => failure = error,
                    None => return Err(failure),
                },
                () = sleep(HEAD_START), if waiting.len() > 0 => {}
            }
        }
    };
    timeout(DIAL_TIMEOUT, race).await?
}
