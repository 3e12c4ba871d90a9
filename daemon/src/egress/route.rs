//! Where an allowed connection leads: its name is resolved once, and each address is checked.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use tokio::net::TcpStream;

use super::name::{Host, Name};
use super::parent::Parent;
use super::session::Session;
use super::ticket::Ticket;
use super::upstream::dial;

/// How many addresses of each family are tried for one connection.
const ADDRESSES_PER_FAMILY: usize = 3;
/// Zones that never hold a public name (RFC 6761, RFC 6762, RFC 8375, and ICANN's `internal`).
const PRIVATE_ZONES: [&str; 5] = ["localhost", "localdomain", "local", "home.arpa", "internal"];

/// A destination that passed every check. Only `Ticket::clear` makes one, and a guest's bytes are
/// sent nowhere else.
pub struct Cleared(Route);

enum Route {
    Direct(Vec<SocketAddr>),
    /// Through the upstream proxy, to any of these, each written as `host:port`.
    Through(Arc<Parent>, Vec<String>),
}

impl Ticket {
    pub async fn dial(&self) -> io::Result<TcpStream> {
        match self.clear().await? {
            Cleared(Route::Direct(addresses)) => dial(addresses).await,
            Cleared(Route::Through(parent, targets)) => Box::pin(parent.tunnel(targets)).await,
        }
    }

    /// The upstream proxy, if this connection goes through it.
    pub fn parent(&self) -> Option<&Arc<Parent>> {
        self.session.egress.parent.as_ref().filter(|parent| parent.carries(&self.host, self.port))
    }

    /// Later calls give the first one's answer.
    pub async fn clear(&self) -> io::Result<&Cleared> {
        self.cleared.get_or_try_init(async || self.route().await.map(Cleared)).await
    }

    async fn route(&self) -> io::Result<Route> {
        Ok(match (self.parent(), &self.host) {
            (Some(parent), Host::Name(name)) if parent.resolves(name, Some(self.port)) => {
                if looks_private(name) {
                    return Err(self.refuse(BlockedProtocol::Tcp, BlockedReason::PrivateAddress));
                }
                Route::Through(parent.clone(), vec![format!("{name}:{}", self.port)])
            }
            (Some(parent), _) => {
                let addresses = self.checked_addresses().await?;
                Route::Through(parent.clone(), addresses.iter().map(ToString::to_string).collect())
            }
            (None, _) => Route::Direct(self.checked_addresses().await?),
        })
    }

    async fn checked_addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let Session { egress, tenant, ledger, .. } = &*self.session;
        let found = match &self.host {
            Host::Name(name) => egress.resolver.resolve(name).await?,
            Host::Literal(address) => vec![*address],
        };
        let local = egress.private.host_addresses()?;
        let mut refusal = None;
        let mut cleared: Vec<SocketAddr> = Vec::new();
        {
            let mut ledger = ledger.lock();
            for address in found {
                let to = SocketAddr::new(address.to_canonical(), self.port);
                let kin = cleared.iter().filter(|other| other.is_ipv4() == to.is_ipv4()).count();
                match ledger.judge(&egress.operator).address(to) {
                    Err(denied) => refusal = Some(denied),
                    Ok(()) if !egress.private.permits(tenant, &self.host, to, &local) => {
                        refusal.get_or_insert(BlockedReason::PrivateAddress.into());
                    }
                    Ok(()) if kin < ADDRESSES_PER_FAMILY => cleared.push(to),
                    Ok(()) => {}
                }
            }
            cleared.sort_by_key(SocketAddr::is_ipv6);
            self.edit(&mut ledger, |open| open.addresses.clone_from(&cleared));
        }
        match refusal {
            _ if !cleared.is_empty() => Ok(cleared),
            Some(refusal) => Err(self.refuse(BlockedProtocol::Tcp, refusal)),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address")),
        }
    }
}

/// All that can be told without resolving it. A proxy completes a lone label with its own domain.
pub(super) fn looks_private(name: &Name) -> bool {
    name.parents().next().is_none() || name.parents().any(|zone| PRIVATE_ZONES.contains(&zone))
}
