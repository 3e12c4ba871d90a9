//! The egress state of one sandbox, which outlives its machines.
//!
//! A connection is judged and registered under the lock that guards the layers. So a change of policy
//! either comes first and judges it, or comes second and finds it.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blastwall_protocol::rest::{Blocked, BlockedProtocol, BlockedReason};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Egress;
use super::address;
use super::blocked::{BlockedWatch, Watchers};
use super::name::{Host, Name};
use super::policy::layer::{Judge, Layers, Lookup, Refusal};
use super::synthetic::Names;

/// How many addresses of each family are tried for one connection.
const ADDRESSES_PER_FAMILY: usize = 3;

pub struct Session {
    egress: Arc<Egress>,
    tenant: String,
    state: Mutex<State>,
    names: Mutex<Names>,
    watchers: Watchers,
    moved: AtomicU64,
}

struct State {
    layers: Layers,
    open: HashMap<u64, Open>,
    next_id: u64,
}

struct Open {
    host: Host,
    port: u16,
    addresses: Vec<SocketAddr>,
    cut: CancellationToken,
    gone: CancellationToken,
}

impl Session {
    pub(super) fn new(egress: Arc<Egress>, tenant: &str, layers: Layers, names: Names) -> Session {
        Session {
            egress,
            tenant: tenant.to_owned(),
            state: Mutex::new(State { layers, open: HashMap::new(), next_id: 0 }),
            names: Mutex::new(names),
            watchers: Watchers::default(),
            moved: AtomicU64::new(0),
        }
    }

    /// Replaces the policy. Connections that it forbids are cut before this returns.
    pub async fn set_layers(&self, layers: Layers) {
        let mut closing = Vec::new();
        {
            let mut state = self.state.lock();
            state.layers = layers;
            let judge = self.judge(&state.layers);
            for open in state.open.values() {
                let verdict = judge
                    .connection(&open.host, open.port)
                    .and_then(|()| open.addresses.iter().try_for_each(|to| judge.address(*to)));
                if let Err(refusal) = verdict {
                    closing.push((
                        open.host.clone(),
                        open.port,
                        refusal,
                        open.cut.clone(),
                        open.gone.clone(),
                    ));
                }
            }
        }
        for (host, port, refusal, cut, _) in &closing {
            self.refuse(host, Some(*port), BlockedProtocol::Tcp, refusal.clone());
            cut.cancel();
        }
        for (.., gone) in closing {
            gone.cancelled().await;
        }
    }

    /// The names that have addresses, in address order.
    pub fn names(&self) -> Vec<String> {
        self.names.lock().list()
    }

    /// Takes over the addresses that a snapshot's guest knows. On failure nothing changes.
    pub fn replace_names(&self, names: &[String]) -> io::Result<()> {
        self.names.lock().replace(names)
    }

    pub fn watch_blocked(&self) -> BlockedWatch {
        self.watchers.watch()
    }

    /// Grows with any traffic, lookups included.
    pub fn bytes_moved(&self) -> u64 {
        self.moved.load(Ordering::Relaxed)
    }

    pub(super) fn count_bytes(&self, bytes: usize) {
        self.moved.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Records a refusal. Callers do this before they tell the guest.
    pub(super) fn refuse(
        &self,
        host: &impl Display,
        port: Option<u16>,
        protocol: BlockedProtocol,
        refusal: impl Into<Refusal>,
    ) {
        let Refusal { reason, rule } = refusal.into();
        let rule = rule.as_deref().map(str::to_owned);
        let host = host.to_string();
        self.watchers.record(&Blocked {
            host,
            port,
            protocol,
            reason,
            rule,
            request: None,
            count: 1,
        });
        (self.egress.on_blocked)(protocol, reason);
    }

    pub(super) fn judge_lookup(&self, name: &Name) -> Result<Lookup, Refusal> {
        self.judge(&self.state.lock().layers).lookup(name)
    }

    pub(super) async fn resolve(&self, name: &Name) -> io::Result<Vec<IpAddr>> {
        self.egress.resolver.resolve(name).await
    }

    pub(super) fn address_of(&self, name: &Name) -> io::Result<Option<Ipv4Addr>> {
        self.names.lock().address_of(name)
    }

    /// What the guest meant by dialling `address`.
    pub(super) fn host_at(&self, address: IpAddr) -> Host {
        match address.to_canonical() {
            IpAddr::V4(ours) if let Some(name) = self.names.lock().name_at(ours) => {
                Host::Name(name)
            }
            other => Host::Literal(other),
        }
    }

    pub(super) fn admit(self: &Arc<Self>, host: &Host, port: u16) -> Result<Ticket, Refusal> {
        if matches!(host, Host::Literal(IpAddr::V4(literal)) if address::is_ours(*literal)) {
            return Err(BlockedReason::PrivateAddress.into());
        }
        let mut state = self.state.lock();
        self.judge(&state.layers).connection(host, port)?;
        let id = state.next_id;
        state.next_id += 1;
        let (cut, gone) = (CancellationToken::new(), CancellationToken::new());
        let open = Open { host: host.clone(), port, addresses: Vec::new(), cut: cut.clone(), gone };
        state.open.insert(id, open);
        Ok(Ticket { session: self.clone(), host: host.clone(), port, id, cut })
    }

    fn judge<'a>(&'a self, layers: &'a Layers) -> Judge<'a> {
        Judge { operator: &self.egress.operator, layers }
    }
}

/// An allowed connection. Whoever holds it closes both sockets before dropping it.
pub struct Ticket {
    pub session: Arc<Session>,
    pub host: Host,
    pub port: u16,
    id: u64,
    cut: CancellationToken,
}

/// Addresses that passed every check. Only `Ticket::clear` makes one, and nothing else can be dialled.
pub struct Cleared(Vec<SocketAddr>);

impl Cleared {
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.0
    }
}

impl Ticket {
    /// Completes when a new policy forbids this connection.
    pub async fn cut(&self) {
        self.cut.cancelled().await;
    }

    /// Records a refusal, and returns the error that ends the connection.
    pub fn refuse(&self, protocol: BlockedProtocol, refusal: impl Into<Refusal>) -> io::Error {
        self.session.refuse(&self.host, Some(self.port), protocol, refusal);
        io::ErrorKind::PermissionDenied.into()
    }

    /// Checks the host that the guest names inside the connection against the one that it dialled.
    pub fn check_claim(&self, protocol: BlockedProtocol, claim: &str) -> Result<(), BlockedReason> {
        let claimed = match Host::parse(claim) {
            Ok(claimed) if claimed == self.host => return Ok(()),
            Ok(claimed) => claimed,
            Err(_) => self.host.clone(),
        };
        self.session.refuse(&claimed, Some(self.port), protocol, BlockedReason::NameMismatch);
        Err(BlockedReason::NameMismatch)
    }

    /// Resolves the host, once, and keeps the addresses that may be dialled.
    pub async fn clear(&self) -> io::Result<Cleared> {
        let Session { egress, tenant, state, .. } = &*self.session;
        let found = match &self.host {
            Host::Name(name) => self.session.resolve(name).await?,
            Host::Literal(address) => vec![*address],
        };
        let local = egress.private.host_addresses()?;
        let mut refusal = None;
        let mut cleared: Vec<SocketAddr> = Vec::new();
        {
            let mut state = state.lock();
            for address in found {
                let to = SocketAddr::new(address.to_canonical(), self.port);
                let kin = cleared.iter().filter(|other| other.is_ipv4() == to.is_ipv4()).count();
                match self.session.judge(&state.layers).address(to) {
                    Err(denied) => refusal = Some(denied),
                    Ok(()) if !egress.private.permits(tenant, &self.host, to, &local) => {
                        refusal.get_or_insert(BlockedReason::PrivateAddress.into());
                    }
                    Ok(()) if kin < ADDRESSES_PER_FAMILY => cleared.push(to),
                    Ok(()) => {}
                }
            }
            cleared.sort_by_key(SocketAddr::is_ipv6);
            if let Some(open) = state.open.get_mut(&self.id) {
                open.addresses.clone_from(&cleared);
            }
        }
        match refusal {
            _ if !cleared.is_empty() => Ok(Cleared(cleared)),
            Some(refusal) => Err(self.refuse(BlockedProtocol::Tcp, refusal)),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address")),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(open) = self.session.state.lock().open.remove(&self.id) {
            open.gone.cancel();
        }
    }
}
