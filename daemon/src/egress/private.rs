//! The operator's exceptions to "public addresses only". No tenant's policy has a say here.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use ipnet::IpNet;
use parking_lot::Mutex;

use super::address::{self, Class};
use super::name::Host;
use super::policy::index::{Index, Purpose, Sets};
use super::policy::rule::{parse_network, trim};
use super::settings::Private;

/// Interfaces come and go, but listing them for each connection would be wasteful.
const HOST_ADDRESSES_LIFETIME: Duration = Duration::from_secs(2);

pub struct PrivateAccess {
    grants: Vec<Grant>,
    own_listeners: Vec<SocketAddr>,
    host_addresses: Mutex<Option<(Instant, Arc<[IpAddr]>)>>,
}

struct Grant {
    hosts: Option<Index>,
    networks: Option<Vec<IpNet>>,
    ports: Option<Vec<u16>>,
    tenants: Option<Vec<String>>,
}

impl PrivateAccess {
    pub fn new(
        entries: &[Private],
        sets: &Sets,
        own_listeners: Vec<SocketAddr>,
    ) -> anyhow::Result<PrivateAccess> {
        Ok(PrivateAccess {
            grants: entries
                .iter()
                .map(|entry| Grant::new(entry, sets))
                .collect::<Result<_, _>>()?,
            own_listeners,
            host_addresses: Mutex::new(None),
        })
    }

    /// The addresses of the host's interfaces.
    pub fn host_addresses(&self) -> std::io::Result<Arc<[IpAddr]>> {
        let mut cache = self.host_addresses.lock();
        if let Some((read_at, addresses)) = &*cache
            && read_at.elapsed() < HOST_ADDRESSES_LIFETIME
        {
            return Ok(addresses.clone());
        }
        let addresses: Arc<[IpAddr]> = if_addrs::get_if_addrs()?.iter().map(|i| i.ip()).collect();
        *cache = Some((Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    /// Whether `host` may lead `tenant` to `to`, on a machine whose own addresses are `local`.
    pub fn permits(&self, tenant: &str, host: &Host, to: SocketAddr, local: &[IpAddr]) -> bool {
        let delivered = address::wrapped(to.ip()).map_or(to.ip(), IpAddr::V4);
        let is_local =
            delivered.is_loopback() || local.contains(&delivered) || local.contains(&to.ip());
        let reaches_daemon = self.own_listeners.iter().any(|listener| {
            let ip = listener.ip().to_canonical();
            listener.port() == to.port()
                && (ip == delivered || ip == to.ip() || (ip.is_unspecified() && is_local))
        });
        match address::classify(to.ip()) {
            _ if reaches_daemon => false,
            Class::Forbidden => false,
            Class::Public if !is_local => true,
            class => self.grants.iter().any(|grant| grant.covers(tenant, host, to, class)),
        }
    }
}

impl Grant {
    fn new(entry: &Private, sets: &Sets) -> anyhow::Result<Grant> {
        ensure!(
            entry.hosts.is_some() || entry.networks.is_some(),
            "egress.private: each entry needs `hosts`, `networks` or both"
        );
        for (key, length) in [
            ("hosts", entry.hosts.as_ref().map(Vec::len)),
            ("networks", entry.networks.as_ref().map(Vec::len)),
            ("ports", entry.ports.as_ref().map(Vec::len)),
            ("tenants", entry.tenants.as_ref().map(Vec::len)),
        ] {
            ensure!(
                length != Some(0),
                "egress.private.{key}: [] matches nothing; fill it in or leave the key out"
            );
        }
        ensure!(
            !entry.ports.iter().flatten().any(|port| *port == 0),
            "egress.private.ports: 0 is not a port; use a number from 1 to 65535"
        );
        let hosts = entry.hosts.as_ref().map(|hosts| {
            Index::compile("egress.private.hosts", hosts, Purpose::Select, sets)
                .map_err(|error| anyhow!(error.with_hint()))
        });
        let network = |text: &String| {
            parse_network(trim(text)).with_context(|| {
                format!("egress.private.networks: {text:?} is not a range such as \"10.0.0.0/8\"")
            })
        };
        let networks = entry.networks.as_ref().map(|texts| texts.iter().map(network).collect());
        Ok(Grant {
            hosts: hosts.transpose()?,
            networks: Option::<anyhow::Result<_>>::transpose(networks)?,
            ports: entry.ports.clone(),
            tenants: entry.tenants.clone(),
        })
    }

    fn covers(&self, tenant: &str, host: &Host, to: SocketAddr, class: Class) -> bool {
        let host_listed = match &self.hosts {
            Some(hosts) => hosts.find(host, Some(to.port())).is_some(),
            None => matches!(host, Host::Literal(_)),
        };
        // A wide range such as 100.64.0.0/10 must not open a metadata service by accident.
        let deliberate = |network: &IpNet| {
            [network.network(), network.broadcast()].map(address::classify) == [Class::Sensitive; 2]
        };
        let address_listed = match &self.networks {
            Some(networks) => networks.iter().any(|network| {
                network.contains(&to.ip()) && (class != Class::Sensitive || deliberate(network))
            }),
            None => class != Class::Sensitive,
        };
        host_listed
            && address_listed
            && self.ports.as_ref().is_none_or(|ports| ports.contains(&to.port()))
            && self.tenants.as_ref().is_none_or(|names| names.iter().any(|name| name == tenant))
    }
}
